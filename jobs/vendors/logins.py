"""The ways of signing in that several vendors share."""

from base64 import b64encode
from typing import Any

from pydantic import BaseModel, Field, SecretStr

from jobs.vendors.api import CredentialsRefused, Login, VendorApi, VendorError, segment
from jobs.vendors.connection import BaseUrl, Connection


class _Token(BaseModel):
    access_token: str


def fixed_token(token: SecretStr, scheme: str = "Bearer") -> Login:
    return Login(lambda: {"Authorization": f"{scheme} {token.get_secret_value()}"})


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
    return Login(lambda: fetch_token(url, data={**form, "client_secret": secret.get_secret_value()}))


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
