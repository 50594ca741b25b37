"""The rules in effect: the operator's file, and what is saved of the API's."""

import pytest

from oddflow.errors import OddflowError
from oddflow.service.monitor.suppressions import InFileError
from oddflow.settings import SettingsError
from tests.alerts.scenes import Scene


def test_a_bad_line_stops_the_start_and_is_named(tmp_path):
    (file := tmp_path / "rules").write_bytes(b"\xef\xbb\xbfport=1\r\n\r\nport=\r\n")
    with pytest.raises(SettingsError, match="rules, line 3: "), Scene(tmp_path, suppressions=file):
        pass


def test_the_file_is_followed_and_a_bad_edit_keeps_the_old_rules(tmp_path, caplog):
    (file := tmp_path / "rules").write_text("port=1")
    with Scene(tmp_path, suppressions=file) as scene:
        for edit in ("port=1\nport=2", "port=1\nprot=30"):
            file.write_text(edit)
            listing = scene.manager.suppressions()
        assert [rule.dest_port for rule in listing.suppressions] == [1, 2]
        assert "line 2" in listing.file_error and "line 2" in caplog.text
        with pytest.raises(InFileError, match="delete it there"):
            scene.manager.unsuppress(listing.suppressions[0].id)
        with pytest.raises(InFileError, match="has this rule already"):
            scene.manager.suppress({"dest_port": 2, "comment": "again"})
        file.write_text("")
        listing = scene.manager.suppressions()
        assert not listing.suppressions and not listing.file_error


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format_version": 3}', "newer"),
        ('{"for', "damaged"),
        ('{"format": 1, "rules": [{"ip": "x"}], "counts": {}, "total": 0}', "damaged"),
    ],
)
def test_saved_rules_that_cannot_be_read_stop_the_start(tmp_path, text, cause):
    (tmp_path / "suppressions.json").write_text(text)
    with pytest.raises(OddflowError, match=cause), Scene(tmp_path):
        pass
