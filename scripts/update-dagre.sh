#!/bin/sh
# Update the vendored dagre layout library of the lineage page, from the configured npm registry.
# Usage: scripts/update-dagre.sh [VERSION]    Then run tests/explore/test_page.py.
set -eu

vendor_directory="$(cd "$(dirname "$0")/../bq_lineage/explore/web/vendor" && pwd)"
temporary_directory="$(mktemp -d)"
trap 'rm -rf "$temporary_directory"' EXIT
cd "$temporary_directory"

tar -xzf "$(npm pack --silent "@dagrejs/dagre@${1:-latest}")"
version="$(node -p 'require("./package/package.json").version')"

# The bundle includes graphlib, under the same license. Its last lines refer to files that are not shipped.
{
    echo "/*! @dagrejs/dagre $version */"
    grep -v -e '^//# sourceMappingURL=' -e '^/\*! For license information' package/dist/dagre.min.js
} > "$vendor_directory/dagre.min.js"
cp package/LICENSE "$vendor_directory/dagre.LICENSE"
echo "dagre $version was written to $vendor_directory"
