"""A loopback Cloud Storage: the part of its JSON API that gcsfs uses to list, read, write and delete."""

import json
import re

from tests.fakes.http import FakeResponse, LoopbackServer

_PATH_PATTERN = re.compile(r"(/upload|/download)?/storage/v1/b/([^/]+)(/o)?/?(.*)", re.DOTALL)
_PAGE_SIZE = 50


def _build_error_response(status, message):
    return FakeResponse(status, {"error": {"code": status, "message": message}})


class FakeStorage(LoopbackServer):
    """`objects` maps `bucket/name` to bytes. Add `env` to the environment. With `deny_access`, every call fails."""

    def __init__(self, buckets=("acme-state",)):
        super().__init__()
        self.buckets = set(buckets)
        self.objects = {}
        self.deny_access = False

    @property
    def env(self):
        return {"STORAGE_EMULATOR_HOST": self.url}

    def handle_request(self, request):
        match = _PATH_PATTERN.fullmatch(request.path)
        if self.deny_access:
            return _build_error_response(403, "The caller does not have storage.objects.create access to the bucket.")
        if not match or match[2] not in self.buckets:
            return _build_error_response(404, "The specified bucket does not exist.")
        bucket, name = match[2], match[4]
        with self.lock:
            if request.method == "POST":
                return self._upload_object(bucket, request)
            if not name:
                return self._list_objects(bucket, request.query) if match[3] else FakeResponse(body={"name": bucket})
            if f"{bucket}/{name}" not in self.objects:
                return _build_error_response(404, "No such object.")
            if request.method == "DELETE":
                del self.objects[f"{bucket}/{name}"]
                return FakeResponse(204)
            if request.query.get("alt") != "media":
                return FakeResponse(body=self._build_object_resource(bucket, name))
            data = self.objects[f"{bucket}/{name}"]
        if byte_range := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", "")):
            return FakeResponse(206, data[int(byte_range[1]) : int(byte_range[2]) + 1 if byte_range[2] else None])
        return FakeResponse(body=data, headers={"Content-Type": "application/octet-stream"})

    def _build_object_resource(self, bucket, name):
        return {
            "kind": "storage#object",
            "bucket": bucket,
            "name": name,
            "size": str(len(self.objects[f"{bucket}/{name}"])),
            "generation": "1",
            "updated": "2027-01-01T00:00:00.000Z",
        }

    def _upload_object(self, bucket, request):
        boundary = re.search(r'boundary="?([^";]+)', request.headers["Content-Type"])[1].encode()
        metadata, data = (
            re.split(rb"\r?\n\r?\n", part, maxsplit=1)[1]
            for part in (b"\n" + request.body).split(b"\n--" + boundary)[1:3]
        )
        name = json.loads(metadata)["name"]
        self.objects[f"{bucket}/{name}"] = data.removesuffix(b"\r") if metadata.endswith(b"\r") else data
        return FakeResponse(body=self._build_object_resource(bucket, name))

    def _list_objects(self, bucket, query):
        prefix = query.get("prefix", "")
        delimiter = query.get("delimiter")
        entries = set()
        for path in self.objects:
            if path.startswith(f"{bucket}/{prefix}"):
                relative_name = path.removeprefix(f"{bucket}/{prefix}")
                entries.add(prefix + ("".join(relative_name.partition(delimiter)[:2]) if delimiter else relative_name))
        remaining_entries = sorted(entry for entry in entries if entry > query.get("pageToken", ""))
        page = remaining_entries[: min(_PAGE_SIZE, int(query.get("maxResults", _PAGE_SIZE)))]
        body = {
            "kind": "storage#objects",
            "items": [self._build_object_resource(bucket, name) for name in page if f"{bucket}/{name}" in self.objects],
            "prefixes": [name for name in page if f"{bucket}/{name}" not in self.objects],
        }
        return FakeResponse(body=body | ({"nextPageToken": page[-1]} if len(page) < len(remaining_entries) else {}))
