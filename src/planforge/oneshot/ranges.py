"""Trying guessed ranges on the model, since TensorRT may crash on shapes that a model cannot take."""

from collections.abc import Collection
from pathlib import Path

from planforge.datasets.generated import generate
from planforge.graph.io.files import load
from planforge.graph.passes.prepare import prepare
from planforge.graph.passes.shapes import fix_shapes
from planforge.graph.session import Session, SessionError
from planforge.graph.signature import Signature
from planforge.oneshot.scratch import Section
from planforge.project.model import Shapes
from planforge.project.profiles import Extent, model_inputs, resolve_profiles
from planforge.runtime.errors import InputError
from planforge.runtime.messages import Profile


def narrowed(
    onnx: Path, signature: Signature, shapes: Shapes, guessed: Collection[str], strict: bool
) -> Section:
    """The profile with each guessed end moved toward the best size, until ONNX Runtime can run the model.

    Unless `strict`, a model that runs at none of them keeps the guess: the made-up values may be at fault.
    """
    extents: dict[str, Extent] = dict(shapes.profiles[0])
    try:
        session = Session(load(onnx))
    except SessionError:  # only the target can tell
        return extents

    def profiles_at(sizes: dict[str, int]) -> tuple[Profile, ...]:
        fixed = {name: (sizes.get(name, best),) * 3 for name, (_, best, _) in extents.items()}
        return resolve_profiles(signature, shapes.model_copy(update={"profiles": (fixed,)}))

    def failure(sizes: dict[str, int]) -> SessionError | None:
        try:
            session.run(generate(model_inputs(signature, shapes, profiles_at(sizes)), 1)[0])
        except SessionError as error:
            return error
        return None

    if error := failure({}):
        fix_shapes(prepare(load(onnx)), profiles_at({}))  # which may know of sizes that do fit
        if not strict:
            return extents
        sizes = ", ".join(f"{name} = {extents[name][1]}" for name in guessed)
        raise InputError(
            f"{onnx} does not run with the guessed {sizes} and made-up values. Give the real sizes with "
            f"--dim or --shape, or pass --no-check. {error}"
        )
    # Dimensions may be tied, as those of two pictures that are concatenated, so all move together first.
    least_fails, most_fails = (failure({name: extents[name][end] for name in guessed}) for end in (0, 2))
    for name in guessed:
        least, best, most = extents[name]
        while least_fails and least < best and failure({name: least}):
            least = min(2 * least, best)
        while most_fails and most > best and failure({name: most}):
            most = max(most // 2, best)
        extents[name] = least, best, most
    return extents
