"""Django's settings, read from environment variables. docs/settings.md describes the variables."""

import gc
import ipaddress
import secrets
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import django_stubs_ext
import environ
from cryptography.fernet import Fernet

from config.environment import (
    MAX_DAYS,
    data_folder,
    days_setting,
    default_sender,
    proxy_settings,
    stored_secret,
    url_setting,
)

# Loading the apps, a batch or a manifest makes many objects and few cycles. With the default threshold, the
# garbage collector takes a fifth of the time.
gc.set_threshold(100_000)
django_stubs_ext.monkeypatch()
env = environ.Env()
BASE_DIR = Path(__file__).resolve().parent.parent

TOCSIN_HOME = data_folder()
TOCSIN_URL = (url_setting("TOCSIN_URL", ("https", "http")) or "http://127.0.0.1:8000").rstrip("/")
TOCSIN_ALLOWED_NETWORKS = [
    ipaddress.ip_network(network.strip(), strict=False)
    for network in env.list("TOCSIN_ALLOWED_NETWORKS", default=[])
]
TOCSIN_PROXIES = proxy_settings()
# Messages may go to these through the proxy, even if this machine cannot look up their addresses.
TOCSIN_PROXY_DOMAINS = [
    *("slack.com", "pagerduty.com", "twilio.com", "logic.azure.com", "api.powerplatform.com"),
    *(domain.strip(" .*").lower() for domain in env.list("TOCSIN_PROXY_DOMAINS", default=[])),
]
# The first key encrypts. The others only decrypt, which allows a key to be rotated.
TOCSIN_ENCRYPTION_KEYS = (
    env.str("TOCSIN_ENCRYPTION_KEYS", "")
    or stored_secret(TOCSIN_HOME / "encryption.keys", lambda: Fernet.generate_key().decode())
).split(",")
SECRET_KEY = env.str("TOCSIN_SECRET_KEY", "") or stored_secret(
    TOCSIN_HOME / "secret.key", lambda: secrets.token_urlsafe(50)
)
TOCSIN_HEARTBEAT_URL = url_setting("TOCSIN_HEARTBEAT_URL", ("https", "http"))
TOCSIN_MAX_BACKLOG = env.int("TOCSIN_MAX_BACKLOG", 100_000)
_KEEP_DAYS = {"runs": 90, "alerts": 400, "deliveries": 90, "set_aside": 90, "measurements": 120}
_KEEP_DAYS["history"] = MAX_DAYS  # for ever, in effect
TOCSIN_KEEP_DAYS = {
    kind: days_setting(f"TOCSIN_KEEP_{kind.upper()}_DAYS", days) for kind, days in _KEEP_DAYS.items()
}
DEBUG = False

# HTTP security

ALLOWED_HOSTS = [urlsplit(TOCSIN_URL).hostname, "127.0.0.1", "localhost", "[::1]"]
ALLOWED_HOSTS += env.list("TOCSIN_ALLOWED_HOSTS", default=[])
CSRF_TRUSTED_ORIGINS = [TOCSIN_URL]
CSRF_FAILURE_VIEW = "ui.middleware.csrf_failure"
if TOCSIN_URL.startswith("https://"):
    SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https")
    SECURE_SSL_REDIRECT = SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = True
    SECURE_REDIRECT_EXEMPT = [r"^healthz$", r"^readyz$", r"^metrics$"]
    SECURE_HSTS_SECONDS = 365 * 24 * 3600
    SECURE_HSTS_INCLUDE_SUBDOMAINS = SECURE_HSTS_PRELOAD = True
CONTENT_SECURITY_POLICY = {
    "DIRECTIVES": {
        "default-src": ["'self'"],
        "img-src": ["'self'", "data:"],
        "object-src": ["'none'"],
        "base-uri": ["'none'"],
        "frame-ancestors": ["'none'"],
    }
}

# Apps, middleware and templates

INSTALLED_APPS = [
    "overview",
    "accounts",
    "pipeline",
    "alerts",
    "monitors",
    "audiences",
    "lineage",
    "jobs",
    "ui",
    "access",
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.humanize",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "django.forms",
    "allauth",
    "allauth.account",
    "allauth.socialaccount",
    "allauth.socialaccount.providers.openid_connect",
    "auditlog",
    "django_filters",
    "django_q",
    "drf_spectacular",
    "drf_spectacular_sidecar",
    "guardian",
    "rest_framework",
]
MIDDLEWARE = [
    "pipeline.intake.middleware.intake_shortcut",
    "django.middleware.security.SecurityMiddleware",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "csp.middleware.CSPMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.auth.middleware.LoginRequiredMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "allauth.account.middleware.AccountMiddleware",
    "access.audit.actor_middleware",
    "ui.middleware.user_time_zone",
    "ui.middleware.return_after_sign_in",
    "ui.double_submit.SubmitOnce",
]
ROOT_URLCONF = "config.urls"
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [BASE_DIR / "templates"],
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]
FORM_RENDERER = "django.forms.renderers.TemplatesSetting"
STATIC_URL = "/static/"
STATICFILES_DIRS = [BASE_DIR / "static"]
WHITENOISE_USE_FINDERS = True
DATA_UPLOAD_MAX_MEMORY_SIZE = 10 * 2**20
DATA_UPLOAD_MAX_NUMBER_FIELDS = 10_000

# Database

_database_url = url_setting("DATABASE_URL", ("postgres", "postgresql", "psql", "pgsql", "sqlite"))
_database: dict[str, Any] = (
    env.db_url_config(_database_url)
    if _database_url
    else {"ENGINE": "django.db.backends.sqlite3", "NAME": TOCSIN_HOME / "tocsin.sqlite3"}
)
DATABASES = {"default": _database}
_database.update(CONN_MAX_AGE=None, CONN_HEALTH_CHECKS=True)
if "sqlite" in _database["ENGINE"]:
    _database["ENGINE"] = "common.db.sqlite"
    _database["OPTIONS"] = _database.get("OPTIONS", {}) | {
        "transaction_mode": "IMMEDIATE",
        "timeout": 30,
        # temp_store: on disk, the undo journal of an upsert is ten times the size of the stored rows.
        "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA temp_store=MEMORY; "
        "PRAGMA cache_size=-16000",
    }
else:
    # Keepalives stop a firewall from dropping an idle connection, and detect a connection that it dropped.
    _database["OPTIONS"] = {
        "connect_timeout": 5,
        "keepalives_idle": 30,
        "keepalives_interval": 10,
        "tcp_user_timeout": 60_000,
    } | _database.get("OPTIONS", {})
CACHES = {
    # Sign-in attempts are counted here, so that every process and machine sees the same count.
    "default": {
        "BACKEND": "django.core.cache.backends.db.DatabaseCache",
        "LOCATION": "access_cache",
        "OPTIONS": {"MAX_ENTRIES": 100_000},
    },
    "memory": {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"},
}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
TIME_ZONE = "UTC"
USE_I18N = False

# Signing in

AUTH_USER_MODEL = "access.User"
ANONYMOUS_USER_NAME = None  # Otherwise guardian stores a user for anonymous requests.
AUTHENTICATION_BACKENDS = ["access.backend.RoleBackend", "guardian.backends.ObjectPermissionBackend"]
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": "django.contrib.auth.password_validation.MinimumLengthValidator"},
    {"NAME": "django.contrib.auth.password_validation.CommonPasswordValidator"},
]
LOGIN_URL = "/accounts/login/"
LOGIN_REDIRECT_URL = "/"

ACCOUNT_ADAPTER = "accounts.pages.AccountAdapter"
ACCOUNT_EMAIL_SUBJECT_PREFIX = ""
ACCOUNT_EMAIL_UNKNOWN_ACCOUNTS = False
ACCOUNT_EMAIL_VERIFICATION = "none"
ACCOUNT_PASSWORD_RESET_TOKEN_GENERATOR = "access.backend.ResetTokens"
ACCOUNT_SESSION_REMEMBER = True
ACCOUNT_UNIQUE_EMAIL = False
# Tocsin itself serves only plain HTTP, so an https address means that there is a proxy.
ALLAUTH_TRUSTED_PROXY_COUNT = env.int("TOCSIN_TRUSTED_PROXIES", 1 if TOCSIN_URL.startswith("https://") else 0)
PASSWORD_RESET_TIMEOUT = 3 * 3600

SOCIALACCOUNT_ADAPTER = "accounts.sso.SingleSignOn"
TOCSIN_OIDC = {
    "issuer": env.str("TOCSIN_OIDC_ISSUER", ""),
    "client_id": env.str("TOCSIN_OIDC_CLIENT_ID", ""),
    "client_secret": env.str("TOCSIN_OIDC_CLIENT_SECRET", ""),
    "name": env.str("TOCSIN_OIDC_NAME", "single sign-on"),
    "scopes": env.str("TOCSIN_OIDC_SCOPES", "openid profile email"),
    "groups_claim": env.str("TOCSIN_OIDC_GROUPS_CLAIM", "groups"),
    "check_minutes": env.float("TOCSIN_OIDC_CHECK_MINUTES", 10),
    "grace_hours": env.float("TOCSIN_OIDC_GRACE_HOURS", 24),
}

# Channels that have one account for the whole installation

TOCSIN_SLACK_BOT_TOKEN = env.str("TOCSIN_SLACK_BOT_TOKEN", "")
# Either of these two turns on the buttons in Slack: through Socket Mode, or through signed HTTP.
TOCSIN_SLACK_APP_TOKEN = env.str("TOCSIN_SLACK_APP_TOKEN", "").strip()
TOCSIN_SLACK_SIGNING_SECRET = env.str("TOCSIN_SLACK_SIGNING_SECRET", "").strip()
TOCSIN_SLACK_URL = env.str("TOCSIN_SLACK_URL", "https://slack.com").rstrip("/")
TOCSIN_PAGERDUTY_URL = env.str("TOCSIN_PAGERDUTY_URL", "https://events.pagerduty.com").rstrip("/")
TOCSIN_TWILIO_URL = env.str("TOCSIN_TWILIO_URL", "https://api.twilio.com").rstrip("/")
TOCSIN_TWILIO_ACCOUNT_SID = env.str("TOCSIN_TWILIO_ACCOUNT_SID", "")
TOCSIN_TWILIO_AUTH_TOKEN = env.str("TOCSIN_TWILIO_AUTH_TOKEN", "")
# A phone number, or the SID of a messaging service.
TOCSIN_TWILIO_FROM = env.str("TOCSIN_TWILIO_FROM", "")

_mail_url = url_setting("EMAIL_URL", environ.Env.EMAIL_SCHEMES)
TOCSIN_SENDS_MAIL = bool(_mail_url)
_mail = env.email_url_config(_mail_url) if _mail_url else {}
vars().update(_mail)
EMAIL_TIMEOUT = 15
TOCSIN_EMAIL_OAUTH = {
    name: value
    for name in (
        "tenant_id",
        "client_id",
        "client_secret",
        "refresh_token",
        "google_key_file",
        "token_url",
        "scope",
    )
    if (value := env.str(f"TOCSIN_EMAIL_{name.upper()}", "").strip())
}
if TOCSIN_EMAIL_OAUTH and _mail_url.startswith("smtp"):
    EMAIL_BACKEND = "audiences.channels.smtp_oauth.EmailBackend"
TOCSIN_EMAIL_FROM = env.str("TOCSIN_EMAIL_FROM", "")
DEFAULT_FROM_EMAIL = TOCSIN_EMAIL_FROM or default_sender(_mail.get("EMAIL_HOST_USER") or "", TOCSIN_URL)

_redis_url = url_setting("TOCSIN_REDIS_URL", ("redis", "rediss", "unix"))
TOCSIN_COLLECTION_WORKERS = max(env.int("TOCSIN_COLLECTION_WORKERS", 10), 3)
# The default cluster measures tables, lists them, reads query logs and checks single sign-on users.
Q_CLUSTER: dict[str, Any] = {
    "name": "tocsin",
    "workers": env.int("TOCSIN_TASK_WORKERS", 3),
    "timeout": 1800,
    "retry": 1900,
    "max_attempts": 1,
    "ack_failures": True,
    # A worker exits after each task, which frees the task's memory and its database connection.
    "recycle": 1,
    # While a cluster's workers are busy, tasks stay in the broker, where another machine can take them.
    "queue_limit": 1,
    "scheduler": False,
    "catch_up": False,
    "save_limit": -1,
    "cache": "memory",
    "log_level": "WARNING",
    **(
        {"redis": _redis_url, "broker_class": "pipeline.redis_broker.RedisAfterCommit"}
        if _redis_url
        else {"orm": "default", "broker_class": "pipeline.brokers.DatabaseBroker", "poll": 0}
    ),
    "ALT_CLUSTERS": {
        "collection": {"workers": TOCSIN_COLLECTION_WORKERS, "scheduler": True},
        # The drain and the slow queue. `max_attempts` would acknowledge a failed task a second time.
        "inbox": {
            "broker_class": "pipeline.brokers.InboxBroker",
            "workers": 2,
            "recycle": 0,
            "max_attempts": 0,
            "timeout": 1890,
            "guard_cycle": 3,
        },
    },
}

# The REST API

REST_FRAMEWORK = {
    "DEFAULT_AUTHENTICATION_CLASSES": [
        "ui.api_policies.KeyAuthentication",
        "rest_framework.authentication.SessionAuthentication",
    ],
    "DEFAULT_PERMISSION_CLASSES": ["rest_framework.permissions.IsAuthenticated"],
    "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
    "DEFAULT_PARSER_CLASSES": ["ui.api_policies.BoundedJSONParser"],
    "DEFAULT_FILTER_BACKENDS": [
        "django_filters.rest_framework.DjangoFilterBackend",
        "ui.api_policies.BoundedSearch",
    ],
    "DEFAULT_PAGINATION_CLASS": "ui.api_policies.ApiPagination",
    "DEFAULT_METADATA_CLASS": "ui.api_policies.MetadataWithoutFields",
    "DEFAULT_SCHEMA_CLASS": "ui.api.Schema",
    "EXCEPTION_HANDLER": "ui.api.exception_handler",
}
SPECTACULAR_SETTINGS = {
    "TITLE": "Tocsin",
    "VERSION": "1",
    "SCHEMA_PATH_PREFIX": "/api/v1",
    # pydantic generates JSON Schema, which OpenAPI 3.0 does not allow.
    "OAS_VERSION": "3.1.0",
    "SERVE_INCLUDE_SCHEMA": False,
    "SERVE_PERMISSIONS": ["rest_framework.permissions.IsAuthenticated"],
    "SWAGGER_UI_DIST": "SIDECAR",
    "SWAGGER_UI_FAVICON_HREF": "SIDECAR",
    "COMPONENT_SPLIT_REQUEST": True,
    # A read-only field can be absent. For example, a key is only in the reply that creates it.
    "COMPONENT_NO_READ_ONLY_REQUIRED": True,
    "GET_LIB_DOC_EXCLUDES": "ui.api.undocumented_bases",
    # The default hook gives each enum a name. Ours would collide, because several fields share a name.
    "POSTPROCESSING_HOOKS": [],
}

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"json": {"()": "common.logging.JsonLines"}},
    "handlers": {"console": {"class": "logging.StreamHandler", "formatter": "json"}},
    "root": {"handlers": ["console"], "level": env.str("TOCSIN_LOG_LEVEL", "WARNING").upper()},
    "loggers": {
        # These log whole URLs, and a webhook's URL is a secret.
        "httpx": {"level": "WARNING"},
        "httpcore": {"level": "WARNING"},
        "django.request": {"level": "ERROR"},
    },
}
