"""Scratch databases on a PostgreSQL server: by default, the one that TEST_DATABASE_URL names."""

import os
from urllib.parse import urlsplit
from uuid import uuid4

import psycopg


def create_database(server_url=None, copy_of=None):
    """The new database's URL, or None when tests run on SQLite."""
    if url := server_url or os.environ.get("TEST_DATABASE_URL"):
        name = f"tocsin_{uuid4().hex}"
        _administer(
            url, f"CREATE DATABASE {name} TEMPLATE {urlsplit(copy_of).path[1:] if copy_of else 'template1'}"
        )
        return urlsplit(url)._replace(path=f"/{name}").geturl()
    return None


def drop_database(url):
    _administer(url, f"DROP DATABASE {urlsplit(url).path[1:]} WITH (FORCE)")


def _administer(url, statement):
    with psycopg.connect(urlsplit(url)._replace(path="/postgres").geturl(), autocommit=True) as connection:
        connection.execute(statement)
