import time

from pydantic import BaseModel, Field, SecretStr, ValidationError, field_validator

from jobs.vendors.api import Login
from jobs.vendors.connection import BaseUrl, Connection
from jobs.vendors.logins import fetch_token
from jobs.vendors.private_keys import rsa_key

SCOPE = "https://www.googleapis.com/auth/cloud-platform"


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
        rsa_key(_key_file(key).private_key)
        return key

    def login(self) -> Login:
        return Login(self._sign_in)

    def _sign_in(self) -> dict[str, str]:
        import jwt

        key, now = _key_file(self.service_account_key), int(time.time())
        claims = {
            "iss": key.client_email,
            "scope": SCOPE,
            "aud": key.token_uri,
            "iat": now,
            "exp": now + 3600,
        }
        assertion = jwt.encode(claims, rsa_key(key.private_key), "RS256", {"kid": key.private_key_id})
        grant = {"grant_type": "urn:ietf:params:oauth:grant-type:jwt-bearer", "assertion": assertion}
        return fetch_token(key.token_uri, data=grant)


def _key_file(key: SecretStr) -> _KeyFile:
    try:
        return _KeyFile.model_validate_json(key.get_secret_value().removeprefix("\ufeff"))
    except ValidationError:
        raise ValueError("This is not the JSON key file of a service account") from None
