import smtplib
from email.utils import parseaddr
from typing import Any

from django.conf import settings
from django.core.mail import EmailMultiAlternatives
from django.core.validators import validate_email
from django.template.loader import render_to_string

from access.text import one_line
from audiences.channels.base import Channel, Envelope, Refused, SendFailed


class Email(Channel):
    name = "email"
    title = "Email"
    concurrency = 8

    def clean(self, target: str, options: dict[str, Any]) -> str:
        validate_email(target)
        return target.lower()

    def lane(self, fingerprint: str) -> str:
        return self.name

    def send(self, envelope: Envelope) -> dict[str, Any]:
        if not settings.TOCSIN_SENDS_MAIL:
            raise Refused("No mail server is set. Set EMAIL_URL and restart Tocsin.")
        message, first = envelope.message, envelope.first_receipt
        domain = parseaddr(settings.DEFAULT_FROM_EMAIL)[1].rpartition("@")[2]
        headers = {"Message-ID": f"<{envelope.id.hex}@{domain}>", "Auto-Submitted": "auto-generated"}
        if first:
            headers["In-Reply-To"] = headers["References"] = first["message_id"]
        mail = EmailMultiAlternatives(
            one_line(message.title, 200),
            render_to_string("audiences/mail/message.txt", {"message": message}),
            to=[envelope.target],
            headers=headers,
        )
        mail.attach_alternative(
            render_to_string("audiences/mail/message.html", {"message": message}), "text/html"
        )
        try:
            mail.send()
        except smtplib.SMTPRecipientsRefused as error:
            raise _judged(*next(iter(error.recipients.values()))) from None
        except smtplib.SMTPResponseException as error:
            raise _judged(error.smtp_code, error.smtp_error) from None
        except OSError as error:
            raise SendFailed(f"The mail server cannot be reached: {error}") from None
        return {"message_id": headers["Message-ID"]}


def _judged(code: int, reply: bytes | str) -> Exception:
    cause = f"SMTP {code} {reply.decode(errors='replace') if isinstance(reply, bytes) else reply}"
    return Refused(cause) if code >= 500 else SendFailed(cause)
