"""A pointer head for a screen agent: one score for each visual token of the newest screen, as pixels.

    python examples/screen_pointer.py "Click the search box" step1.png step2.png step3.png
    python examples/screen_pointer.py "Click the search box" --video recording.mp4

Earlier screens are history. Asked turn by turn, each request encodes only its new screenshot, and
the head still gets the hidden state of every token.

This head is untrained: it scores a token by its likeness to the instruction's last token, so expect
little of its aim. docs/hidden-states.md shows how a trained one loads its tensors from a checkpoint.
"""

import argparse

import torch

from foveal import LLM, HeadInput, MediaReport


def newest_units(report: MediaReport) -> list[int]:
    """Of a video, those of its last frame. Of a tiled picture, the tiles without the overview."""
    units = range(len(report.spans))
    newest = [
        unit for unit in units if not report.unit_times or report.unit_times[unit] == report.unit_times[-1]
    ]
    return [unit for unit in newest if report.boxes[unit] != (0, 0, 1, 1)] or newest


def token_centres(report: MediaReport, unit: int) -> torch.Tensor:
    """[tokens, 2]: x and y in the original's pixels."""
    (left, top, right, bottom), (rows, columns) = report.boxes[unit], report.grids[unit]
    xs = left + (right - left) * (torch.arange(columns) + 0.5) / columns
    ys = top + (bottom - top) * (torch.arange(rows) + 0.5) / rows
    return torch.cartesian_prod(ys, xs).flip(1) * torch.tensor(report.source_size)


def pointer(prompt: HeadInput) -> torch.Tensor:
    """[visual tokens, 3]: x, y and a probability."""
    screen = prompt.media[-1]
    units = newest_units(screen)
    states = torch.cat([prompt.hidden_states[slice(*screen.spans[unit])] for unit in units])
    scores = torch.cosine_similarity(states, prompt.hidden_states[-1], dim=1).mul(50).softmax(0)
    return torch.column_stack([torch.cat([token_centres(screen, unit) for unit in units]), scores.cpu()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("instruction")
    parser.add_argument("screenshots", nargs="*")
    parser.add_argument("--video")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    arguments = parser.parse_args()
    screens = [{"type": "image", "image": path} for path in arguments.screenshots]
    screens += [{"type": "video", "video": arguments.video}] if arguments.video else []

    llm, history = LLM(arguments.model, heads={"pointer": pointer}), []
    for screen in screens:
        history.append({"role": "user", "content": [screen, {"type": "text", "text": arguments.instruction}]})
        [result] = llm.encode(history, pooling_task="pointer", add_generation_prompt=True)
        x, y, score = result.outputs.data[result.outputs.data[:, 2].argmax()].tolist()
        encoded = [item.num_encoded_units for item in result.media]
        print(f"({x:.0f}, {y:.0f}) with probability {score:.2f}; units encoded: {encoded}")
        history.append({"role": "assistant", "content": f"click({x:.0f}, {y:.0f})"})


if __name__ == "__main__":
    main()
