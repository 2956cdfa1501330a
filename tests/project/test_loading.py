import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from planforge.project.loader import load_project
from planforge.project.schema import ProjectSettings, json_schema
from planforge.project.specs import Scope, engine_spec, engine_specs
from planforge.runtime.errors import InputError

CLEAN = """\
version: 1
targets:
  desktop: {runtime: rtx}
  orin:
    ssh: nvidia@bench
    env: {THREADS: "4"}
    workspace: 4GiB
    tactic_sources: [-cublas, -cudnn]
datasets:
  street: {path: images/street, samples: 500}
models:
  detector:
    onnx: models/detector.onnx
    inputs:
      images:
        shape: [1, 3, 640, 640]
        image: {color: rgb, resize: letterbox}
    calibration: {dataset: street, method: entropy}
    variants:
      fp16: {precision: fp16}
      int8:
        precision: int8
        accuracy: {min_cosine: 0.99, max_error: 0.001}
    overrides:
      orin: {variants: [int8], inputs: {images: {shape: [1, 3, 320, 320]}}}
  stereo:
    onnx: models/stereo.onnx
    plugins: [{library: {desktop: build/volume.so, orin: {on_target: /opt/volume.so}}, register: add_volume}]
"""


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "planforge.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_project(tmp_path)

    return load


@pytest.fixture
def errors(load, tmp_path):
    def errors(text):
        with pytest.raises(InputError) as raised:
            load(text)
        return str(raised.value).replace(f"{tmp_path}/planforge.yaml", "").splitlines()

    return errors


SPELLINGS = {
    "byte-order mark": b"\xef\xbb\xbf" + CLEAN.encode(),
    "UTF-16": CLEAN.encode("utf-16"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "capitals": CLEAN.replace("precision: fp16", "precision: FP16").replace("entropy", "Entropy"),
    "4GB": CLEAN.replace("4GiB", "4GB"),
    "4 GiB": CLEAN.replace("4GiB", "4 GiB"),
    "4096M": CLEAN.replace("4GiB", "4096M"),
    "x between sizes": CLEAN.replace("[1, 3, 640, 640]", "1x3x640x640"),
    "exponent": CLEAN.replace("0.001", "1e-3"),
    "leading zero": CLEAN.replace("samples: 500", "samples: 0500"),
    "unquoted number": CLEAN.replace('"4"', "4"),
    "precision from the name": CLEAN.replace("fp16: {precision: fp16}", "fp16:"),
    "one for a list": CLEAN.replace("variants: [int8]", "variants: int8"),
    "anchors": "x-jetson: &jetson {workspace: 4GiB, ssh: other}\n"
    + CLEAN.replace("workspace: 4GiB", "<<: *jetson"),
}


@pytest.mark.parametrize("text", SPELLINGS.values(), ids=SPELLINGS)
def test_other_spellings_give_the_clean_files_project(load, text):
    assert load(text).model_dump() == load(CLEAN).model_dump()


def test_paths_are_relative_to_the_file_and_know_the_home_folder(load, tmp_path):
    project = load(CLEAN.replace("images/street", "~/street"))
    assert project.models["detector"].onnx == tmp_path / "models/detector.onnx"
    assert project.datasets["street"].path == Path.home() / "street"
    assert project.store == tmp_path / ".planforge"


def test_a_model_alone_is_a_project(load):
    (spec,) = engine_specs(load("models: {net: net.onnx}"))
    assert (spec.target, spec.variant, spec.settings.precision) == ("local", "fp16", "fp16")


def test_all_errors_come_at_once_with_their_lines_and_the_nearest_key(errors):
    text = (
        CLEAN.replace("workspace:", "worspace:")
        .replace("samples: 500", "samples: many")
        .replace("color:", "colour:")
        .replace("dataset: street", "dataset: stret")
        .replace("    onnx: models/stereo.onnx\n", "")
    )
    assert errors(text) == [
        ":7: targets.orin.worspace: unknown key; did you mean 'workspace'?",
        ":10: datasets.street.samples: expected a valid integer, found 'many'",
        ":17: models.detector.inputs.images.image.colour: unknown key; did you mean 'color'?",
        ":18: models.detector.calibration.dataset: there is no dataset 'stret'; did you mean 'street'?",
        ":26: models.stereo.onnx: this key is required; add it",
    ]


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("  orin:\n", "  desktop: {}\n  orin:\n", ":4: duplicate key 'desktop', first given on line 3"),
        ("    ssh:", "\tssh:", "Indent with spaces"),
        (
            "    ssh: ",
            "    ssh:",
            ":5: this is not YAML: mapping values are not allowed in this context. Put a space",
        ),
        ("version: 1", "version:\xa01", "no-break space"),
        ("images/street", '"C:\\images"', "single quotes"),
        ("samples: 500", "samples: 1.000", "digits alone"),
        ("samples: 500", "samples: yes", "digits alone"),
        ("color: rgb", "scale: 0.00392156862745098", "divided by `scale`, not multiplied; write 255"),
        ("color: rgb", "mean: [123.7, 116.3, 103.5]", "set `scale: 1`"),
        ("ssh: nvidia@bench", "deploy_to: $HOME/models", "write ~"),
        ("4GiB", "4096", "give a unit"),
        ("4GiB", "lots", "write it like 512MiB"),
        ("-cudnn", "-cudn", "is not a tactic source"),
        ("version: 1", "version: 2", "version: expected 1, found 2"),
        ("variants: [int8]", "variants: [int9]", "there is no variant 'int9'; did you mean 'int8'?"),
        ("      orin: {variants", "      oirn: {variants", "there is no target 'oirn'; did you mean 'orin'?"),
        ("[1, 3, 640, 640]", "{min: [2], opt: [1], max: [4]}", "out of order"),
        ("  stereo:", "  ../stereo:", "cannot be a name"),
        ("nvidia@bench", "-oProxyCommand=id", "is not a host"),
        ("method: entropy", "cache: a.cache, method: mse", "remove `method` or `cache`"),
        ("on_target", "ontarget", "did you mean 'on_target'?"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(errors, old, new, said):
    assert said in "\n".join(errors(CLEAN.replace(old, new)))


LAUGHS = "x-0: &a0 [1, 1]\n" + "".join(f"x-{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "holds no sections"),
        ("# " + "x" * 2**20, "larger than 1 MiB"),
        ("a: " + "[" * 100_000, "more than 32 levels"),
        ("a: &loop [*loop]", "more than 32 levels"),
        ("a: &loop {<<: *loop}", "more than 32 levels"),
        (LAUGHS, "expands to more than"),
        (b"models: {caf\xe9: a.onnx}", "not UTF-8"),
        ("models: !!python/object/apply:os.getcwd []", "expected a section"),
    ],
    ids=["empty", "huge", "deep", "cyclic", "cyclic merge", "aliases", "latin-1", "python tag"],
)
def test_a_file_past_the_limits_is_refused(errors, text, said):
    assert said in errors(text)[0]


def test_a_missing_file_says_how_to_get_one(tmp_path):
    with pytest.raises(InputError, match="planforge init"):
        load_project(tmp_path)


def test_later_layers_win_key_by_key(load):
    project = load("""
targets: {a: {workspace: 1GiB, tf32: false, sparsity: true, aux_streams: 1}}
models:
  m:
    onnx: m.onnx
    workspace: 2GiB
    tf32: true
    sparsity: false
    accuracy: {min_cosine: 0.5, max_error: 3}
    inputs: {x: {shape: [8], image: {color: bgr}}}
    variants: {fp16: {workspace: 3GiB, tf32: false, accuracy: {max_error: 2}}}
    overrides: {a: {workspace: 4GiB, inputs: {x: {shape: [4]}}}}
""")
    spec = engine_spec(project, "m", "fp16", "a")
    options = spec.settings.builder_options()
    assert (options.workspace, options.tf32, options.sparsity, options.aux_streams) == (
        4 << 30,
        False,
        False,
        1,
    )
    assert (spec.accuracy.min_cosine, spec.accuracy.max_error) == (0.5, 2)
    assert (spec.shapes.inputs["x"].shape.max, spec.shapes.inputs["x"].image.color) == ((4,), "bgr")


def test_an_override_narrows_the_variants_of_its_target(load):
    specs = engine_specs(load(CLEAN), Scope(models=["detector"]))
    assert [(spec.variant, spec.target) for spec in specs] == [
        ("fp16", "desktop"),
        ("int8", "desktop"),
        ("int8", "orin"),
    ]


@pytest.mark.parametrize(
    ("scope", "said"),
    [
        (Scope(models=["detecter"]), "did you mean 'detector'"),
        (Scope(["detector"], ["fp16"], ["orin"]), "No engine matches"),
    ],
)
def test_a_choice_of_nothing_is_refused(load, scope, said):
    with pytest.raises(InputError, match=said):
        engine_specs(load(CLEAN), scope)


@pytest.fixture(scope="module")
def schema():
    return json.loads(json.dumps(json_schema(ProjectSettings)))


@pytest.mark.parametrize("name", ["4GB", "x between sizes", "precision from the name", "anchors"])
def test_the_json_schema_accepts_what_planforge_does(schema, name):
    assert not list(jsonschema.Draft202012Validator(schema).iter_errors(yaml.safe_load(SPELLINGS[name])))


def test_the_json_schema_refuses_a_mistyped_key_and_explains_every_right_one(schema):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(CLEAN.replace("workspace:", "worspace:")), schema)
    sections = {"Project": schema, **schema["$defs"]}
    keys = {
        (name, key): each for name, section in sections.items() for key, each in section["properties"].items()
    }
    assert [key for key, each in keys.items() if not each.get("description")] == []
