"""A connection's settings, the rules that protect their secrets, and the shared ways of signing in."""

import time
from base64 import b64encode
from functools import lru_cache
from typing import Annotated, Any, Self, get_args
from urllib.parse import urlsplit

from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, SecretStr, field_validator, model_validator

from jobs.vendors.api import CredentialsRefused, Login, VendorApi, VendorError, segment
from tocsin.shared.text import web_link

GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
MAX_SETTING_LENGTH = 20_000


def _base_url(url: str) -> str:
    parts = urlsplit(url)
    if not web_link(url) or not parts.hostname or parts.port == 0:
        raise ValueError("Give an address that starts with https:// or http://")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("Give the address without a user name, password or query")
    return url.rstrip("/")


BaseUrl = Annotated[str, AfterValidator(_base_url)]


class Connection(BaseModel):
    """A field of type `SecretStr` is never shown. A field whose name ends in `url` is an address."""

    model_config = ConfigDict(
        extra="forbid", str_strip_whitespace=True, coerce_numbers_to_str=True, defer_build=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def is_not_too_long(cls, value: Any) -> Any:
        # For a secret, pydantic's own `str_max_length` gives an error that does not name the limit.
        if isinstance(value, str) and len(value) > MAX_SETTING_LENGTH:
            raise ValueError(f"Give at most {MAX_SETTING_LENGTH:,} characters")
        return value

    @classmethod
    def secret_names(cls) -> list[str]:
        types = {name: field.annotation for name, field in cls.model_fields.items()}
        return [name for name, kind in types.items() if SecretStr in (kind, *get_args(kind))]

    @classmethod
    def edited(cls, stored: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
        """Applies `given` over the stored settings. An empty secret keeps the stored one; None removes it.

        A change of address drops the secrets. Otherwise an editor could have them sent to their own server.
        """
        secrets = cls.secret_names()
        given = {name: value for name, value in given.items() if value != "" or name not in secrets}
        has_moved = any(
            str(value or cls.model_fields[name].default).rstrip("/") != stored.get(name)
            for name, value in given.items()
            if name.endswith("url") and name in stored
        )
        kept = {name: value for name, value in stored.items() if not (has_moved and name in secrets)}
        return {name: value for name, value in {**kept, **given}.items() if value not in (None, "")}

    @classmethod
    def shown(cls, stored: dict[str, Any]) -> dict[str, Any]:
        secrets = cls.secret_names()
        return {name: value for name, value in stored.items() if name not in secrets}

    def stored(self) -> dict[str, Any]:
        """Includes the secrets, so store it only in an encrypted field."""
        secrets = {name: value.get_secret_value() for name, value in self if isinstance(value, SecretStr)}
        return self.model_dump(mode="json", exclude_none=True) | secrets

    def needs_one_of(self, *choices: tuple[str, ...]) -> Self:
        if not any(all(getattr(self, name) for name in names) for names in choices):
            raise ValueError("Give " + ", or ".join(" and ".join(names) for names in choices))
        return self


class _Token(BaseModel):
    access_token: str


def fixed_token(token: SecretStr, scheme: str = "Bearer") -> Login:
    return lambda: {"Authorization": f"{scheme} {token.get_secret_value()}"}


def basic_header(user: str, password: SecretStr) -> dict[str, str]:
    return {"Authorization": "Basic " + b64encode(f"{user}:{password.get_secret_value()}".encode()).decode()}


def fetch_token(url: str, **request: Any) -> dict[str, str]:
    """Posts to a token endpoint, and returns the header for the token that it gives."""
    api = VendorApi(url)
    try:
        token = api.read(api.send("POST", "", **request), _Token).access_token
    except VendorError as error:
        # OAuth answers a wrong client or grant with 400.
        raise (CredentialsRefused(str(error), 400) if error.status == 400 else error) from None
    return {"Authorization": f"Bearer {token}"}


def client_credentials(url: str, client_id: str, secret: SecretStr, **extra: str) -> Login:
    form = {"grant_type": "client_credentials", "client_id": client_id, **extra}
    return lambda: fetch_token(url, data={**form, "client_secret": secret.get_secret_value()})


# Loading a key is slow, and every webhook loads its integration's settings.
@lru_cache(32)
def rsa_key(pem: str, passphrase: str = "") -> RSAPrivateKey:
    try:
        key = load_pem_private_key(pem.encode(), passphrase.encode() or None)
    except (ValueError, TypeError):
        raise ValueError("The private key is not in PEM form, or its passphrase is wrong") from None
    if not isinstance(key, RSAPrivateKey):
        raise ValueError("The private key must be an RSA key")
    return key


class EntraLogin(Connection):
    """An application registered in Microsoft Entra ID."""

    tenant_id: str = Field(title="Tenant ID")
    client_id: str = Field(title="Client ID")
    client_secret: SecretStr
    login_url: BaseUrl = Field(
        default="https://login.microsoftonline.com",
        title="Sign-in address",
        description="Differs only in a national cloud.",
    )

    def login(self, scope: str) -> Login:
        url = f"{self.login_url}/{segment(self.tenant_id)}/oauth2/v2.0/token"
        return client_credentials(url, self.client_id, self.client_secret, scope=scope)


class _KeyFile(BaseModel):
    client_email: str
    private_key: str
    private_key_id: str = ""
    token_uri: BaseUrl = "https://oauth2.googleapis.com/token"


class GoogleLogin(Connection):
    service_account_key: SecretStr = Field(
        description="The whole JSON key file.", json_schema_extra={"multiline": True}
    )

    @field_validator("service_account_key")
    @classmethod
    def is_a_key_file(cls, key: SecretStr) -> SecretStr:
        rsa_key(_key_file(key.get_secret_value()).private_key)
        return key

    def sign_in(self) -> dict[str, str]:
        url, form = google_grant(self.service_account_key.get_secret_value(), GOOGLE_SCOPE)
        return fetch_token(url, data=form)


def google_grant(key_file: str, scope: str, **more_claims: str) -> tuple[str, dict[str, str]]:
    """The URL and the form with which a service account asks for a token."""
    import jwt

    key, now = _key_file(key_file), int(time.time())
    claims = {"iss": key.client_email, "scope": scope, "aud": key.token_uri, "iat": now, "exp": now + 3600}
    assertion = jwt.encode(
        claims | more_claims, rsa_key(key.private_key), "RS256", {"kid": key.private_key_id}
    )
    return key.token_uri, {
        "grant_type": "urn:ietf:params:oauth:grant-type:jwt-bearer",
        "assertion": assertion,
    }


def _key_file(text: str) -> _KeyFile:
    try:
        return _KeyFile.model_validate_json(text.removeprefix("\ufeff"))
    except ValueError:
        raise ValueError("This is not the JSON key file of a service account") from None


class DatabricksLogin(Connection):
    url: BaseUrl = Field(
        title="Workspace address", description="Such as https://dbc-1234.cloud.databricks.com"
    )
    client_id: str = Field(default="", title="Client ID", description="From a service principal.")
    client_secret: SecretStr | None = None
    token: SecretStr | None = Field(
        default=None, title="Personal access token", description="Instead of a service principal."
    )

    @model_validator(mode="after")
    def can_sign_in(self) -> Self:
        return self.needs_one_of(("client_id", "client_secret"), ("token",))

    def api(self) -> VendorApi:
        if self.client_id and self.client_secret:
            client = basic_header(self.client_id, self.client_secret)
            form = {"grant_type": "client_credentials", "scope": "all-apis"}
            token_url = f"{self.url}/oidc/v1/token"
            return VendorApi(self.url, lambda: fetch_token(token_url, data=form, headers=client))
        assert self.token
        return VendorApi(self.url, fixed_token(self.token))
