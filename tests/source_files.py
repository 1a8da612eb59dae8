"""The package's files, by their modules' names."""

from pathlib import Path

ROOT = Path(__file__).parents[1]


FILES = {
    ".".join(["rollout", *path.relative_to(top).with_suffix("").parts]): path
    for top, folder in ((ROOT / "rollout", ""), (ROOT, "recipes"))
    for path in (top / folder).rglob("*.py")
}
