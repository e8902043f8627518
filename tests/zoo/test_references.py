import sys

from bigbatch.zoo.references import resolve_reference


def test_same_module_name_resolves_per_project(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    for project in ("first", "second"):
        (tmp_path / project).mkdir()
        (tmp_path / project / "duplicate_settings.py").write_text(f"NAME = {project!r}")
        (tmp_path / project / "duplicate.py").write_text("from duplicate_settings import NAME\ndef name(): return NAME")
    order = ["first", "second", "first"]
    assert [resolve_reference("duplicate:name", base_directory=tmp_path / project)() for project in order] == order
