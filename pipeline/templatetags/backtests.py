from django import template

register = template.Library()


@register.inclusion_tag("pipeline/backtest_panel.html")
def backtest_panel() -> dict[str, str]:
    """Goes inside the monitor form, whose fields it posts."""
    return {}
