"""Validate events and their facets against the schemas in OPENLINEAGE_SPEC_DIR and in this package."""

import functools
import json
import os
from pathlib import Path

from jsonschema import Draft202012Validator
from referencing import Registry, Resource

import bq_lineage

SPEC_DIR = os.environ.get("OPENLINEAGE_SPEC_DIR")
PACKAGE_SCHEMA_DIR = Path(bq_lineage.__file__).parent / "events" / "schemas"
_validated_hashes = set()


@functools.cache
def _load_registry():
    files = [*Path(SPEC_DIR).rglob("*.json"), *PACKAGE_SCHEMA_DIR.glob("*.json")]
    schemas = [json.loads(file.read_text()) for file in files]
    return Registry().with_resources((schema["$id"], Resource.from_contents(schema)) for schema in schemas)


@functools.cache
def _get_validator(schema_url):
    checker = Draft202012Validator.FORMAT_CHECKER
    return Draft202012Validator({"$ref": schema_url}, registry=_load_registry(), format_checker=checker)


def _validate_once(value, schema_url):
    key = hash((schema_url, json.dumps(value)))
    if key not in _validated_hashes:
        _get_validator(schema_url).validate(value)
        _validated_hashes.add(key)


def validate_events(events):
    """Validate `events` and return them as a list. Validation is skipped if OPENLINEAGE_SPEC_DIR is not set."""
    events = list(events)
    for event in events if SPEC_DIR else ():
        _validate_once(event, event["schemaURL"])
        for owner in (event.get("run", {}), event["job"], *event.get("inputs", ()), *event.get("outputs", ())):
            for group in ("facets", "inputFacets", "outputFacets"):
                for facet in owner.get(group, {}).values():
                    _validate_once(facet, facet["_schemaURL"])
    return events


def parse_events(text):
    """Parse and validate the events in the JSON Lines `text`."""
    return validate_events(json.loads(line) for line in text.splitlines())
