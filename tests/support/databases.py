"""Scratch databases on a PostgreSQL server: by default, the one that TEST_DATABASE_URL names."""

import os
from urllib.parse import urlsplit
from uuid import uuid4

import psycopg


def create_database(server_url=None, copy_of=None):
    """The new database's URL, or None when tests run on SQLite."""
    if url := server_url or os.environ.get("TEST_DATABASE_URL"):
        name = f"tocsin_{uuid4().hex}"
        _administer(url, f"CREATE DATABASE {name} TEMPLATE {name_of(copy_of) if copy_of else 'template1'}")
        return url_of(url, name)
    return None


def drop_database(url):
    _administer(url, f"DROP DATABASE IF EXISTS {name_of(url)} WITH (FORCE)")


def rename_database(url, new_url):
    _administer(url, f"ALTER DATABASE {name_of(url)} RENAME TO {name_of(new_url)}")


def database_exists(url):
    return _administer(url, f"SELECT FROM pg_database WHERE datname = '{name_of(url)}'") > 0


def name_of(url):
    return urlsplit(url).path[1:]


def url_of(server_url, name):
    return urlsplit(server_url)._replace(path=f"/{name}").geturl()


def _administer(url, statement):
    """Returns the number of rows."""
    with psycopg.connect(url_of(url, "postgres"), autocommit=True) as connection:
        return connection.execute(statement).rowcount
