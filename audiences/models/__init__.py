from audiences.models.audience import Audience, Recipient
from audiences.models.delivery import Delivery
from audiences.models.pace import Pace
from audiences.models.report import Capability, Report
from audiences.models.subscription import Subscription

__all__ = ["Audience", "Capability", "Delivery", "Pace", "Recipient", "Report", "Subscription"]
