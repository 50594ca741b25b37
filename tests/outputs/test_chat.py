"""Each chat service gets the body that its documentation asks for, and wire text stays text."""

import json
from urllib.parse import urlsplit

import pytest

from oddflow.service.monitor.outputs.chat import service_of
from oddflow.service.monitor.outputs.webhook import Webhook
from tests.outputs.receivers import event_with, web_server

HOSTILE = "up.example.net ```<!channel> <users/all> @everyone\n[a](https://evil.example)"
SHOWN = "up.example.net '''\u2039!channel\u203a \u2039users/all\u203a @everyone [a](https://evil.example)"
HEADLINE = "ODDFLOW test alert: 192.0.2.1 to 198.51.100.1 (severity 3)"
LINK = "https://ids.example/#/incidents/7"


def posted_to(service):
    event = event_with(*(letter * 5000 for letter in "abcdef")) | {"host": "s" * 5000}
    event["alert"]["metadata"] |= {"summary": [HOSTILE], "link": [LINK]}
    with web_server() as (url, requests):
        Webhook(urlsplit(f"{service}+{url}/hook?key=1")).deliver(event)
    [(path, _, body)] = requests
    return path, body


@pytest.mark.parametrize(
    ("url", "service"),
    [
        ("hooks.slack.com/services/T0/B0/x", "slack"),
        ("hooks.slack.com/triggers/T0/1/x", None),
        ("prod-1.westus.logic.azure.com:443/workflows/1/triggers/manual/paths/invoke", "teams"),
        ("a.1.environment.api.powerplatform.com/powerautomate/automations/direct", "teams"),
        ("discord.com/api/webhooks/1/x?thread_id=2", "discord"),
        ("discord.com/api/webhooks/1/x/slack", None),
        ("chat.googleapis.com/v1/spaces/A/messages?key=x", "googlechat"),
        ("example.com/chat.googleapis.com/", None),
    ],
)
def test_a_service_is_known_by_its_url(url, service):
    assert service_of(urlsplit(f"https://{url}")) == service


def test_slack():
    _, body = posted_to("slack")
    plain, link = (block["text"] for block in body["blocks"])
    assert body["text"] == HEADLINE and link["text"] == f"<{LINK}|Open in oddflow>"
    assert plain["type"] == "plain_text" and SHOWN in plain["text"] and len(plain["text"]) <= 3000


def test_teams():
    _, body = posted_to("teams")
    [attachment] = body["attachments"]
    assert body["type"] == "message" and body["event_type"] == "alert"
    assert attachment["contentType"] == "application/vnd.microsoft.card.adaptive"
    card = attachment["content"]
    assert card["body"][1]["inlines"] == [{"type": "TextRun", "text": SHOWN}]
    assert card["actions"][0]["url"] == LINK and '"TextBlock"' not in json.dumps(card)


def test_discord():
    path, body = posted_to("discord")
    before, code, after = body["content"].split("```")
    assert (before.strip(), after.strip()) == (HEADLINE, LINK) and SHOWN in code
    assert len(body["content"]) <= 2000 and body["allowed_mentions"] == {"parse": []}
    assert path == "/hook?key=1&wait=true"


def test_google_chat():
    _, body = posted_to("googlechat")
    assert list(body) == ["text"] and "<" not in body["text"]
    assert SHOWN in body["text"].split("```")[1]
