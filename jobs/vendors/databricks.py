from typing import Self

from pydantic import Field, SecretStr, model_validator

from jobs.vendors.api import Login, VendorApi
from jobs.vendors.connection import BaseUrl, Connection
from jobs.vendors.logins import basic_header, fetch_token, fixed_token


class DatabricksLogin(Connection):
    url: BaseUrl = Field(
        title="Workspace address", description="Such as https://dbc-1234.cloud.databricks.com"
    )
    client_id: str = Field(default="", title="Client ID", description="Of a service principal.")
    client_secret: SecretStr | None = None
    token: SecretStr | None = Field(
        default=None, title="Personal access token", description="In place of a service principal."
    )

    @model_validator(mode="after")
    def can_sign_in(self) -> Self:
        return self.needs_one_of(("client_id", "client_secret"), ("token",))

    def api(self) -> VendorApi:
        if self.client_id and self.client_secret:
            client = basic_header(self.client_id, self.client_secret)
            form = {"grant_type": "client_credentials", "scope": "all-apis"}
            login = Login(lambda: fetch_token(f"{self.url}/oidc/v1/token", data=form, headers=client))
            return VendorApi(self.url, login)
        assert self.token
        return VendorApi(self.url, fixed_token(self.token))
