"""Compiles Protobuf schemas into descriptors, with the protoc of grpcio-tools."""

import base64
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import google.type.date_pb2
import grpc_tools
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.message import DecodeError

from nextwatch.stream.formats.binary import BadSchema

# Schemas import these, and those of google/protobuf and google/type, without naming them as references.
_CONFLUENT = {
    "confluent/meta.proto": """syntax = "proto3"; package confluent; import "google/protobuf/descriptor.proto";
        message Meta {
            string doc = 1; map<string, string> params = 2; repeated string tags = 3; repeated Rule rules = 4;
        }
        message Rule { string name = 1; string doc = 2; string expr = 3; string sql = 4; }
        extend google.protobuf.FileOptions { Meta file_meta = 1088; }
        extend google.protobuf.MessageOptions { Meta message_meta = 1088; }
        extend google.protobuf.FieldOptions { Meta field_meta = 1088; }
        extend google.protobuf.EnumOptions { Meta enum_meta = 1088; }
        extend google.protobuf.EnumValueOptions { Meta enum_value_meta = 1088; }""",
    "confluent/type/decimal.proto": """syntax = "proto3"; package confluent.type;
        message Decimal { bytes value = 1; uint32 precision = 2; int32 scale = 3; }""",
    "confluent/type/variant.proto": """syntax = "proto3"; package confluent.type;
        message Variant { bytes metadata = 1; bytes value = 2; }""",
}
_REGISTERED = "(registered).proto"  # the name given to a registry's schema, which has none


def compile_file(path: Path) -> Any:
    """The FileDescriptorSet of a .proto file, which is its last. Imports may be relative to any folder above it."""
    path = path.absolute()
    return _compile(path.name, {}, path.parents)


def compile_registered(schema: str, references: Mapping[str, str]) -> Any:
    """As `compile_file`. Each schema is text, or a descriptor in base64, as some clients register it."""
    return _compile(_REGISTERED, {**references, _REGISTERED: schema}, ())


def _compile(main: str, schemas: Mapping[str, str], folders: Sequence[Path]) -> Any:
    with tempfile.TemporaryDirectory() as scratch:
        sources, given, made = Path(scratch, "sources"), Path(scratch, "given"), Path(scratch, "made")
        descriptors = FileDescriptorSet()
        for name, schema in (_CONFLUENT | dict(schemas)).items():
            if (descriptor := _descriptor(schema)) is not None:
                descriptor.name = name
                descriptors.file.append(descriptor)
            else:
                _write_within(sources, name, schema)
        given.write_bytes(descriptors.SerializeToString())
        installed = Path(grpc_tools.__file__).parent / "_proto", Path(google.type.date_pb2.__file__).parents[2]
        paths = [f"--proto_path={folder}" for folder in (*folders, sources, *installed)]
        arguments = [*paths, f"--descriptor_set_in={given}", f"--descriptor_set_out={made}", "--include_imports", main]
        # In a session of its own, it does not get the Ctrl-C that is meant for this process.
        command = [sys.executable, "-m", "grpc_tools.protoc", *arguments]
        run = subprocess.run(command, cwd=scratch, capture_output=True, errors="replace", start_new_session=True)
        if run.returncode < 0:
            raise ChildProcessError(f"protoc was ended by signal {-run.returncode}")
        if run.returncode:
            problems = [line for line in run.stderr.replace(f"{sources}/", "").splitlines() if "warning:" not in line]
            raise BadSchema(f"protoc says: {' '.join(problems[:3]):.400}")
        return FileDescriptorSet.FromString(made.read_bytes())


def _descriptor(schema: str) -> Any:
    try:
        return FileDescriptorProto.FromString(base64.b64decode(schema, validate=True))
    except ValueError, DecodeError:
        return None


def _write_within(folder: Path, name: str, text: str) -> None:
    try:
        path = (folder / name).resolve()
        path.relative_to(folder.resolve())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")
    except ValueError, IsADirectoryError, NotADirectoryError, FileExistsError:
        raise BadSchema(f"a reference cannot be named {name!r:.80}") from None
