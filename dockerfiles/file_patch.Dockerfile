# Replaces the one file called FILE in the installed Python package PACKAGE, such as aiter's mla_gluon.py.
# Input: `patch`, the new file, with its sha256. Never built on a real vLLM image.
ARG BASE
FROM ${BASE}
ARG PACKAGE
ARG FILE
ARG PATCH_SHA256
COPY patch/ /opt/overlay/patch/
RUN set -eu; \
    [ -n "${PATCH_SHA256:-}" ] || { echo "give the file's sha256 as overlay.inputs.patch.sha256"; exit 1; }; \
    echo "${PATCH_SHA256}  $(ls -d /opt/overlay/patch/*)" | sha256sum -c; \
    root=$(python3 -c 'import importlib.util as u, sys; print(u.find_spec(sys.argv[1]).submodule_search_locations[0])' "$PACKAGE"); \
    target=$(find "$root" -type f -name "$FILE"); \
    [ -f "$target" ] || { echo "$PACKAGE must hold exactly one $FILE, and holds: ${target:-none}"; exit 1; }; \
    cp /opt/overlay/patch/* "$target"
