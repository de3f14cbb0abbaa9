"""The packages of the distribution; everything else is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    # The recipes live in configs/ and are installed as plsc.recipes.
    packages=[*find_packages(include=["plsc*", "passes*"]), "plsc.recipes"],
    package_dir={"plsc.recipes": "configs"},
    package_data={"": ["**/*.cc", "**/*.cu", "**/*.cuh", "**/*.h", "*.yaml", "py.typed"]},
)
