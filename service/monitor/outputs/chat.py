"""Alerts as messages for chat services. Names from the wire never become markup or a mention."""

import re
from collections.abc import Callable
from urllib.parse import SplitResult

from oddflow.output import Record

MAX_REASONS = 3
MAX_LINE = 300  # five lines and a link fit in Discord's 2,000 characters
SUPPRESS_EMBEDS = 4
LINK_TEXT = "Open in oddflow"
# Slack's workflow triggers, and Discord's /slack and /github, take other bodies.
_URLS = {
    "slack": r"hooks\.slack(-gov)?\.com/services/.*",
    "teams": r"[^/]+\.(webhook\.office\.com|logic\.azure\.(com|us)|api\.powerplatform\.com)/.*",
    "discord": r"(\w+\.)?discord(app)?\.com/api/(v\d+/)?webhooks/\d+/[^/]+/?",
    "googlechat": r"chat\.googleapis\.com/.*",
}
_LOOKALIKES = str.maketrans("`<>", "'\u2039\u203a")


def service_of(url: SplitResult) -> str | None:
    """By the URL's prefix, as in slack+https://, or by its host."""
    if "+" in url.scheme:
        return url.scheme.partition("+")[0]
    place = f"{url.hostname}{url.path}"
    return next((name for name, pattern in _URLS.items() if re.fullmatch(pattern, place)), None)


def headline(event: Record) -> str:
    """Fit for a field in which markup is read: it has nothing from the wire but addresses."""
    ends = " to ".join(event[end] for end in ("src_ip", "dest_ip") if event.get(end))
    title = ": ".join(filter(None, [event["alert"]["signature"], ends]))
    return f"{title} (severity {event['alert']['severity']})"


def generic(event: Record) -> Record:
    return {**event, "text": headline(event)}


def _details(event: Record) -> list[str]:
    metadata = event["alert"]["metadata"]
    lines = dict.fromkeys([*metadata.get("summary", []), *metadata.get("reason", [])[:MAX_REASONS]])
    sensor = [f"Sensor: {event['host']}"] if event.get("host") else []
    return [
        "".join(c if c.isprintable() else " " for c in line[:MAX_LINE]).translate(_LOOKALIKES)
        for line in [*lines, *sensor]
    ]


def _links(event: Record) -> list[str]:
    return list(event["alert"]["metadata"].get("link", []))


def _slack(event: Record) -> Record:
    texts = [
        {
            "type": "plain_text",
            "text": "\n".join([headline(event), *_details(event)]),
            "emoji": False,
        },
        *({"type": "mrkdwn", "text": f"<{link}|{LINK_TEXT}>"} for link in _links(event)),
    ]
    return {"text": headline(event), "blocks": [{"type": "section", "text": t} for t in texts]}


def _teams(event: Record) -> Record:
    """The event stays, since a Logic App that reads it has the same kind of URL as a workflow."""
    runs = [{"text": headline(event), "weight": "Bolder"}, *({"text": t} for t in _details(event))]
    card = {
        "type": "AdaptiveCard",
        "version": "1.2",
        # Unlike a TextBlock, a TextRun reads no Markdown.
        "body": [{"type": "RichTextBlock", "inlines": [{"type": "TextRun", **r}]} for r in runs],
        "actions": [
            {"type": "Action.OpenUrl", "title": LINK_TEXT, "url": u} for u in _links(event)
        ],
    }
    attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "content": card}
    return generic(event) | {"type": "message", "attachments": [attachment]}


def _with_code_block(event: Record) -> str:
    return "\n".join([headline(event), "```", *_details(event), "```", *_links(event)])


def _discord(event: Record) -> Record:
    content = _with_code_block(event)
    return {"content": content, "allowed_mentions": {"parse": []}, "flags": SUPPRESS_EMBEDS}


def _google_chat(event: Record) -> Record:
    """It refuses a body with any field that it does not know."""
    return {"text": _with_code_block(event)}


BODIES: dict[str | None, Callable[[Record], Record]] = {
    None: generic,
    "slack": _slack,
    "teams": _teams,
    "discord": _discord,
    "googlechat": _google_chat,
}
