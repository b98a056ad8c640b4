"""Settings for the channels that take one account for the whole installation."""

import environ

_env = environ.Env()

TOCSIN_SLACK_BOT_TOKEN = _env.str("TOCSIN_SLACK_BOT_TOKEN", "")
TOCSIN_SLACK_URL = _env.str("TOCSIN_SLACK_URL", "https://slack.com").rstrip("/")
TOCSIN_PAGERDUTY_URL = _env.str("TOCSIN_PAGERDUTY_URL", "https://events.pagerduty.com").rstrip("/")
TOCSIN_TWILIO_URL = _env.str("TOCSIN_TWILIO_URL", "https://api.twilio.com").rstrip("/")
TOCSIN_TWILIO_ACCOUNT_SID = _env.str("TOCSIN_TWILIO_ACCOUNT_SID", "")
TOCSIN_TWILIO_AUTH_TOKEN = _env.str("TOCSIN_TWILIO_AUTH_TOKEN", "")
# A phone number, or the SID of a messaging service.
TOCSIN_TWILIO_FROM = _env.str("TOCSIN_TWILIO_FROM", "")
