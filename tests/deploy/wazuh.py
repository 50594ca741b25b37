"""As much of Wazuh's matching as deploy/siem/wazuh-rules.xml uses."""

import re
from functools import reduce
from xml.etree import ElementTree

from tests.deploy.files import DEPLOY

ANY_EVE_ALERT = "86601"


def level_of(event, parent=ANY_EVE_ALERT):
    """The level of the deepest rule that matches, or None. Siblings are tried highest first."""

    def text(name):
        return str(reduce(dict.__getitem__, name.split("."), event))

    assert event["timestamp"] and event["event_type"] == "alert"
    rules = ElementTree.parse(DEPLOY / "siem" / "wazuh-rules.xml").getroot()
    for rule in sorted(rules, key=lambda rule: -int(rule.get("level"))):
        if rule.findtext("if_sid") == parent and all(
            re.search(field.text, text(field.get("name"))) for field in rule.iter("field")
        ):
            assert all(map(text, re.findall(r"\$\((.*?)\)", rule.findtext("description"))))
            return level_of(event, rule.get("id")) or int(rule.get("level"))
    return None
