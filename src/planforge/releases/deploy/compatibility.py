"""Whether a device can load an engine, and whether a release's callers can go on calling it."""

from collections.abc import Iterator, Sequence

from planforge.datasets.labels.classes import are_names, plain_name
from planforge.datasets.sources import some_of
from planforge.releases.release import Member, Release
from planforge.runtime.decoding.heads import HEADS
from planforge.runtime.messages import BuilderOptions, Fingerprint, Profile, TensorSpec
from planforge.runtime.tensorrt.header import PlanHeader
from planforge.runtime.tensorrt.tensors import show_range, show_shape, within

_AMPERE = 8.0


def why_unloadable(built: Fingerprint, options: BuilderOptions, device: Fingerprint) -> Iterator[str]:
    """Why TensorRT would refuse the engine. Another CUDA, or GPU of the same capability, is no reason."""
    if (built.runtime, built.tensorrt) != (device.runtime, device.tensorrt):
        header = PlanHeader(built.runtime, built.tensorrt)
        if reason := header.why_incompatible(device, options.version_compatible):
            yield reason
    if built.gpu and not device.gpu:
        yield f"built on a {built.gpu}, but the device has no GPU that it can use"
    elif built.gpu and built.is_jetson != device.is_jetson:  # even with `hardware_compatibility`
        yield (
            f"built on a {built.jetson or built.gpu}, and engines do not move between a Jetson and another "
            "platform"
        )
    wanted = options.compute_capabilities or tuple(filter(None, [built.compute_capability]))
    found = device.compute_capability
    if wanted and found and found not in wanted:
        widened = options.hardware_compatibility == "ampere_plus" and float(found) >= _AMPERE
        widened &= not device.is_jetson
        if not widened:
            yield f"built for compute capability {', '.join(wanted)}, but the {device.gpu} has {found}"


def interface_changes(old: Release, new: Release) -> Iterator[str]:
    """What could break a program written for `old`. Wider ranges of shapes, or more models, cannot."""
    for model, before in old.models.items():
        if model not in new.models:
            yield f"{model} is no longer in the release"
        else:
            after = new.models[model]
            changes = [
                *_changes(before, after),
                *_changed_decoding(before, after),
                *_changed_classes(before, after),
            ]
            yield from (f"{model}: {change}" for change in changes)


def _changes(old: Member, new: Member) -> list[str]:
    tensors = [*_changed("input", old.inputs, new.inputs), *_changed("output", old.outputs, new.outputs)]
    return tensors or [
        f"it no longer takes {', '.join(f'{name} {show_range(each)}' for name, each in profile.items())}"
        for profile in old.profiles
        if not any(_covers(other, profile) for other in new.profiles)
    ]


def _changed_decoding(old: Member, new: Member) -> Iterator[str]:
    """`detections` has the same shape whatever the head."""
    if old.decodes and new.decodes and HEADS[new.decodes].needs_nms > HEADS[old.decodes].needs_nms:
        yield f"its boxes now need NMS, since its head was {old.decodes} and is {new.decodes}"


def _changed_classes(old: Member, new: Member) -> Iterator[str]:
    """Classes that are added at the end change no other's number."""
    before, after = (member.classes or (member.task or {}).get("classes") or () for member in (old, new))
    if not (before and after):
        return
    if isinstance(before, int) or isinstance(after, int) or not (are_names(before) and are_names(after)):
        then, now = (each if isinstance(each, int) else len(each) for each in (before, after))
        if now < then:
            yield f"it had {then} classes and has {now}"
        return
    names = list(map(plain_name, after))
    changed = [(at, name) for at, name in enumerate(before) if names[at : at + 1] != [plain_name(name)]]
    if gone := [name for _, name in changed if plain_name(name) not in names]:
        yield f"classes are removed or renamed ({some_of(gone)})"
    if moved := [
        f"{name} from {at} to {names.index(plain_name(name))}" for at, name in changed if name not in gone
    ]:
        yield f"classes are renumbered ({some_of(moved)})"


def _changed(what: str, old: Sequence[TensorSpec], new: Sequence[TensorSpec]) -> Iterator[str]:
    before, after = ({spec.name: _shown(spec) for spec in specs} for specs in (old, new))
    for name in before | after:
        if before.get(name) != after.get(name):
            yield f"{what} {name} was {before.get(name, 'absent')} and is {after.get(name, 'absent')}"
    if before.keys() == after.keys() and list(before) != list(after):
        yield f"the {what}s are in another order"


def _shown(spec: TensorSpec) -> str:
    return f"{spec.dtype} {show_shape(size if isinstance(size, int) else '?' for size in spec.shape)}"


def _covers(new: Profile, old: Profile) -> bool:
    return all(within(each.min, new[name]) and within(each.max, new[name]) for name, each in old.items())
