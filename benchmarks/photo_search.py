"""Times SigLIP 2 from a folder's files to their vectors, and one query, against ONNX Runtime and OpenVINO.

    python benchmarks/photo_search.py export WORK         # needs onnx; writes the towers for both peers
    python benchmarks/photo_search.py time WORK photos/   # needs onnxruntime and openvino

The peers get transformers' processor and batches of four. Each contender runs in a process of its own, and
is timed once it has loaded and embedded one batch. Install OpenVINO with --no-deps, which leaves out its
telemetry. On one core, as under taskset, the times are CPU times, which other programs disturb less.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import PIL.Image

MODEL = "google/siglip2-base-patch16-224"
BATCH = 4
QUERIES = [f"a photo of {count} dogs on a beach" for count in range(6)]
Embed = Callable[[Sequence[Any]], Any]


def export(work: Path) -> None:
    import torch
    import transformers

    class Pictures(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.tower = transformers.SiglipVisionModel.from_pretrained(MODEL)

        def forward(self, pixels: torch.Tensor) -> Any:
            return self.tower(pixels).pooler_output

    class Texts(torch.nn.Module):
        """It starts from the tokens' rows, as exporting their table would take gigabytes of memory."""

        def __init__(self) -> None:
            super().__init__()
            self.tower: Any = transformers.SiglipTextModel.from_pretrained(MODEL)
            np.save(work / "tokens.npy", self.tower.embeddings.token_embedding.weight.detach().numpy())
            del self.tower.embeddings.token_embedding

        def forward(self, rows: torch.Tensor) -> Any:
            x = self.tower.encoder(rows + self.tower.embeddings.position_embedding.weight).last_hidden_state
            return self.tower.head(self.tower.final_layer_norm(x)[:, -1])

    for name, tower, shape in [("vision", Pictures, (BATCH, 3, 224, 224)), ("text", Texts, (1, 64, 768))]:
        with torch.no_grad():
            torch.onnx.export(tower().eval(), (torch.rand(shape),), work / f"{name}.onnx", dynamo=False)


def ours() -> tuple[Embed, Embed]:
    from foveal import LLM

    llm = LLM(MODEL, mm_processor_cache_gb=0)

    def embed(prompts: Sequence[Any]) -> Any:
        return [result.outputs.embedding for result in llm.embed(prompts, use_tqdm=False)]

    return lambda files: embed([{"multi_modal_data": {"image": file}} for file in files]), embed


def peer(name: str, work: Path) -> tuple[Embed, Embed]:
    import transformers

    def load(file: Path) -> Callable[[Any], Any]:
        if name == "openvino":
            import openvino

            compiled = openvino.Core().compile_model(file, "CPU")
            return lambda x: compiled(x)[0]
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = len(os.sched_getaffinity(0))  # By default it ignores taskset.
        session = onnxruntime.InferenceSession(file, options)
        return lambda x: session.run(None, {session.get_inputs()[0].name: x})[0]

    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    tokens = np.load(work / "tokens.npy", mmap_mode="r")
    text, vision = load(work / "text.onnx"), load(work / "vision.onnx")

    def pictures(files: Sequence[Any]) -> Any:
        vectors = []
        for first in range(0, len(files), BATCH):
            batch = [PIL.Image.open(file).convert("RGB") for file in files[first : first + BATCH]]
            vectors.append(vision(processor(images=batch, return_tensors="np")["pixel_values"]))
        return np.concatenate(vectors)

    def texts(queries: Sequence[Any]) -> Any:
        ids = processor(text=queries, padding="max_length", max_length=64, return_tensors="np")["input_ids"]
        return text(np.asarray(tokens[ids]))

    return pictures, texts


def measure(name: str, work: Path, folders: Sequence[Path]) -> None:
    pictures, texts = ours() if name == "foveal" else peer(name, work)
    clock = time.process_time if len(os.sched_getaffinity(0)) == 1 else time.perf_counter

    def timed(embed: Embed, inputs: Sequence[Any]) -> tuple[float, Any]:
        start = clock()
        vectors = np.array(embed(inputs))
        return (clock() - start) / len(inputs), vectors / np.linalg.norm(vectors, axis=1)[:, None]

    figures = {"query": median(timed(texts, [query])[0] for query in QUERIES)}
    pictures(sorted(folders[0].iterdir())[-BATCH:])
    for folder in folders:
        files = sorted(folder.iterdir())
        figures[folder.name], vectors = timed(pictures, files[: len(files) // BATCH * BATCH])
        if name == "foveal":
            np.save(work / f"{folder.name}.npy", vectors)
        figures[f"{folder.name}, least cosine"] = (
            (vectors * np.load(work / f"{folder.name}.npy")).sum(1).min()
        )
    print(name, json.dumps({key: round(float(value), 6) for key, value in figures.items()}), flush=True)


if __name__ == "__main__":
    verb, *paths = sys.argv[1:]
    if verb == "export":
        export(Path(paths[0]))
    elif verb == "time":
        for contender in ("foveal", "onnxruntime", "openvino"):
            subprocess.run([sys.executable, __file__, contender, *paths], check=True)
    else:
        measure(verb, Path(paths[0]), [Path(path) for path in paths[1:]])
