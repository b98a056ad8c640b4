"""Pages in this process."""

import re
from html import unescape
from urllib.parse import urljoin, urlsplit

from django.test import Client
from django.urls import is_valid_path

from access.models import User


def browsing(driver):
    """A client signed in as a user that `Driver.user` made."""
    client = Client()
    client.force_login(User.objects.get(pk=driver.account["id"]))
    return client


def crawl(client):
    """Follows links from the home page, and returns one path for each route, none of them broken."""
    found, waiting = {}, [("/", "")]
    while waiting:
        path, linked_from = waiting.pop(0)
        match = is_valid_path(urlsplit(path).path)
        assert match, f"{linked_from} links to {path}"
        route = match.route
        if route not in found:
            found[route], reply = path, client.get(path)
            assert reply.status_code in (200, 302), f"{linked_from} links to {path}"
            for link in (
                [] if reply.streaming else re.findall(r'(?:<a\s[^>]*?href|hx-get)="([^"#]+)', reply.text)
            ):
                target = urljoin(path, unescape(link))
                if target.startswith("/") and not target.startswith(("/admin/", "/api/")):
                    waiting.append((target, path))
    return list(found.values())
