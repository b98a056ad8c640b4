"""Settings for signing in, and for what a signed-in request carries."""

SIGN_IN_APPS: list[str] = []
SIGN_IN_MIDDLEWARE = [
    "access.pages.middleware.readers_time_zone",
    "access.pages.middleware.whole_page_sign_in",
]

AUTHENTICATION_BACKENDS = ["access.backend.RoleBackend", "guardian.backends.ObjectPermissionBackend"]
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": "django.contrib.auth.password_validation.MinimumLengthValidator"},
    {"NAME": "django.contrib.auth.password_validation.CommonPasswordValidator"},
]
LOGIN_URL = "/admin/login/"
LOGIN_REDIRECT_URL = "/"
