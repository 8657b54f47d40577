"""Write the tables of docs/config.md from the daemon's own table of config.pbtxt's fields."""

from pathlib import Path

from nnservice.daemon.repository.config.fields import TABLE, Treatment

PAGE = Path(__file__).resolve().parent.parent / "docs/config.md"
MARK = "<!-- The rest is written by tools/document_config.py. -->\n"
HEADINGS = {
    Treatment.HONOURED: "Honoured",
    Treatment.IGNORED: "Ignored, with one line in the log",
    Treatment.REFUSED: "Refused: the load fails and names the field",
}


def page() -> str:
    text = PAGE.read_text().partition(MARK)[0] + MARK
    for treatment, rows in TABLE.items():
        text += f"\n## {HEADINGS[treatment]}\n\n| Field | Notes |\n| --- | --- |\n"
        for paths, note in rows.items():
            text += f"| {', '.join(f'`{path}`' for path in paths.split())} | {note} |\n"
    return text


if __name__ == "__main__":
    PAGE.write_text(page())
