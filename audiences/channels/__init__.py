from audiences.channels.base import Channel
from audiences.channels.email import Email
from audiences.channels.pagerduty import PagerDuty
from audiences.channels.slack import Slack
from audiences.channels.sms import Sms
from audiences.channels.teams import Teams
from audiences.channels.webhook import Webhook

CHANNELS: dict[str, Channel] = {
    channel.name: channel for channel in (Email(), Slack(), Teams(), PagerDuty(), Sms(), Webhook())
}
