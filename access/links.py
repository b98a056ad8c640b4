from django.conf import settings


def absolute(path: str) -> str:
    """A link that works from a mail or a chat message."""
    return f"{settings.TOCSIN_URL}{path}"
