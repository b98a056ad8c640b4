from audiences.channels.base import Channel
from audiences.channels.email import Email
from audiences.channels.webhook import Webhook

CHANNELS: dict[str, Channel] = {channel.name: channel for channel in (Email(), Webhook())}
