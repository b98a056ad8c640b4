from audiences.models.audience import Audience, Recipient
from audiences.models.delivery import Delivery

__all__ = ["Audience", "Delivery", "Recipient"]
