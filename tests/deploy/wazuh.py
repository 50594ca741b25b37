"""As much of Wazuh's matching as the files in deploy/siem use, by its manuals."""

import json
import re
from functools import reduce
from xml.etree import ElementTree

import yaml

from tests.deploy.files import DEPLOY

ANY_EVE_ALERT = "86601"
VERSION_5 = DEPLOY / "siem" / "wazuh-5"
HELPERS = {
    "starts_with": lambda subject, text: subject.startswith(text),
    "contains": lambda subject, text: text in subject,
    "parse_json": lambda _, text: json.loads(text),
    "array_append": lambda _, item: [item],
    "to_string": lambda _, number: str(number),
}


def level_of(event, parent=ANY_EVE_ALERT):
    """The level of the deepest rule that matches, or None. Siblings are tried highest first."""

    def text(name):
        return str(_field(event, name) or "")

    assert event["timestamp"] and event["event_type"] == "alert"
    rules = ElementTree.parse(DEPLOY / "siem" / "wazuh-rules.xml").getroot()
    for rule in sorted(rules, key=lambda rule: -int(rule.get("level"))):
        if rule.findtext("if_sid") == parent and all(
            re.search(field.text, text(field.get("name"))) for field in rule.iter("field")
        ):
            return level_of(event, rule.get("id")) or int(rule.get("level"))
    return None


def findings_of(event):
    """The level and title that each matching rule of Wazuh 5 gives."""
    fields, found = _decoded(json.dumps(event)), []
    for rule in yaml.safe_load_all((VERSION_5 / "rules.yml").read_text()):
        detection = rule["detection"]
        wanted, *unwanted = (
            detection[name].items() <= fields.items()
            for name in detection["condition"].split(" and not ")
        )
        if wanted and not any(unwanted):
            title = rule["metadata"]["title"]
            title = re.sub(r"{{ (\S+) }}", lambda name: fields.get(name[1], ""), title)
            found.append((rule["level"], title))
    return found


def _decoded(line):
    decoder = yaml.safe_load((VERSION_5 / "decoder.yml").read_text())
    fields = {"event.original": line}

    def value(text, subject=None):
        if call := re.fullmatch(r'(\w+)\("?(.*?)"?\)', text):
            return HELPERS[call[1]](subject, value(call[2]))
        return fields.get(text[1:], _field(fields, text[1:])) if text[0] == "$" else text

    def passes(checks):
        return all(value(test, value(f"${name}")) for one in checks for name, test in one.items())

    for block in decoder["normalize"] if passes(decoder["check"]) else []:
        for step in block["map"] if passes(block.get("check", [])) else []:
            [(name, text)] = step.items()
            if (result := value(text)) is not None:
                fields[name] = result
    return fields


def _field(event, name):
    return reduce(lambda part, key: (part or {}).get(key), name.split("."), event)
