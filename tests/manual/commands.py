"""Running the commands that a page of the manual shows."""

from tests.support.docs import blocks
from tests.support.projects import planforge


def run(page, section, changes=None):
    """Run a section's commands, and give what each printed."""
    outputs = []
    for command in blocks(page, "sh", section)[0].commands:
        outputs.append(planforge(*((changes or {}).get(word, word) for word in command)))
        assert outputs[-1].status == 0, (command, outputs[-1])
    return outputs
