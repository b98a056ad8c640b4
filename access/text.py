"""Makes text from outside safe to store and show."""

import re

MAX_ERROR_LENGTH = 8_000
MASK = "***"

_COLOUR = re.compile(r"\x1b\[[0-?]{0,32}[ -/]{0,4}[@-~]")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff]")
_SECRET_NAME = (
    r"(?:password|passwd|passphrase|pwd|secret|token|credentials?|signature|\bsig"
    r"|(?:api|access|secret|private|account|routing)[_-]?key)"
)
_SECRETS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----)[^-]*",
        r"(://[^\s:/@]{0,200}:)[^\s/]{1,500}(?=@)",
        r"(\bauthorization['\"]?\s{0,3}[:=]\s{0,3}['\"]?(?:\w{1,10} )?)[^\s'\",;]+",
        r"(\bbearer )[\w.~+/=:-]{8,}",
        rf"({_SECRET_NAME}\\?['\"]?\s{{0,3}}[:=]\s{{0,3}})(?:\\?\"[^\"\n]*\"|'[^'\n]*'|[^\s&;,]+)",
        rf"(--{_SECRET_NAME} )\S+",
        r"(\b(?:password|identified by) )'[^'\n]*'",
        r"(hooks\.slack\.com/\w{1,20}/)[\w/]+",
        r"()\b(?:xox[a-z]-[\w-]{10,}|gh[pousr]_\w{20,}|dapi[0-9a-f]{32}|dbt[cu]_[\w-]{20,}|whsec_[\w+/=]{20,}"
        r"|(?-i:A[KS]IA[0-9A-Z]{16})|(?-i:eyJ)[\w-]{8,2000}\.[\w-]{8,}\.[\w-]+)",
    )
]
# Most errors hold no secret, and one scan is far quicker than all the patterns above.
_HINT = re.compile(
    r"pass|pwd|secret|token|cred|sig|(?:api|access|private|account|routing).?key|://|auth|bearer|identified"
    r"|slack|xox|gh._|dapi|dbt._|whsec|a[ks]ia|eyj"
)


def printable(text: str) -> str:
    """Without colour codes, NUL bytes and other control characters."""
    return text if text.isprintable() else _CONTROL.sub("", _COLOUR.sub("", text))


def mask_secrets(text: str) -> str:
    if _HINT.search(text.lower()):
        for pattern in _SECRETS:
            text = pattern.sub(rf"\g<1>{MASK}", text)
    return text


def shorten(text: str, limit: int) -> str:
    """Keeps both ends: an error starts with what failed, and a traceback ends with why."""
    if len(text) <= limit:
        return text
    notice = f"\n… {len(text) - limit:,} characters left out …\n"
    if limit < 2 * len(notice):
        return text[: limit - 1] + "…"
    half = (limit - len(notice) - 8) // 2
    return f"{text[:half]}\n… {len(text) - 2 * half:,} characters left out …\n{text[-half:]}"


def clean_error(text: str | None) -> str:
    # Masking comes before shortening, which could cut a secret off from the word that marks it.
    return shorten(mask_secrets(printable(text)).strip(), MAX_ERROR_LENGTH) if text else ""


def one_line(text: str, limit: int = 500) -> str:
    line = " ".join(printable(text).split())
    return line if len(line) <= limit else line[: limit - 1] + "…"


def web_link(url: str | None) -> str:
    """The URL if it is safe to show as a link, else nothing."""
    return url if url and len(url) <= 2000 and re.fullmatch(r"(?i)https?://[^\s\x00-\x1f<>\"|]+", url) else ""
