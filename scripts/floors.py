"""Prints the pip constraints with which `make test-floors` installs.

They hold each requirement of pyproject.toml at its floor, so the install fails if a floor does not
exist or contradicts another. The development tools keep their versions from constraints.txt.
"""

import re
import tomllib

from scripts.install_extras import PYPROJECT, package_name


def floor_constraints(pyproject: str, tested: str) -> list[str]:
    parsed = tomllib.loads(pyproject)
    extras = parsed["project"]["optional-dependencies"]
    requirements = [*parsed["build-system"]["requires"], *parsed["project"]["dependencies"]]
    requirements += [requirement for extra in extras.values() for requirement in extra]
    tools = set(map(package_name, extras["dev"]))
    pins = {package_name(line): line for line in tested.splitlines() if package_name(line) in tools}
    for requirement in requirements:
        if floor := re.search(r">= *([\w.]+)", requirement.partition(";")[0]):
            pins[package_name(requirement)] = f"{package_name(requirement)}=={floor[1]}"
    return sorted(pins.values())


if __name__ == "__main__":
    tested = PYPROJECT.with_name("constraints.txt").read_text("utf-8")
    print(*floor_constraints(PYPROJECT.read_text("utf-8"), tested), sep="\n")
