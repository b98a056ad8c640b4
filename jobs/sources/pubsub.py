"""Checks that a Pub/Sub push comes from one service account."""

import time
from functools import lru_cache
from typing import Any

from pydantic import BaseModel

from jobs.sources.base import Hook, Unverified
from jobs.vendors.api import VendorApi

KEYS_URL = "https://www.googleapis.com/oauth2/v3/certs"
ISSUERS = ["accounts.google.com", "https://accounts.google.com"]
KEYS_KEPT_SECONDS = 600


class _Keys(BaseModel):
    keys: list[dict[str, Any]]


def verify_push(hook: Hook, account: str) -> None:
    import jwt

    token = hook.headers.get("Authorization", "").removeprefix("Bearer ")
    try:
        key_id = jwt.get_unverified_header(token).get("kid", "")
        key = jwt.PyJWKSet(_keys(KEYS_URL, int(time.time()) // KEYS_KEPT_SECONDS))[key_id]
        claims = jwt.decode(
            token, key, ["RS256"], audience=hook.url, issuer=ISSUERS, leeway=60, options={"require": ["exp"]}
        )
    except (jwt.PyJWTError, KeyError):
        raise Unverified(
            "The token is missing, expired, not Google's, or meant for another address."
        ) from None
    # Anyone with a Google account can get a token that passes every check above.
    if str(claims.get("email")).lower() != account.lower() or not claims.get("email_verified"):
        raise Unverified("The token is another service account's.")


@lru_cache(1)
def _keys(url: str, period: int) -> list[dict[str, Any]]:
    return VendorApi(url).get("", _Keys).keys
