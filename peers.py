"""What people would use instead, for bench.py: FinBERT's architecture, BERT-base with a three-class head.

The head is random, which makes no difference to speed. `python peers.py TEXT` labels one text, to time a start.
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

PEER = "google-bert/bert-base-uncased"
Peer = Callable[[list[str], int], Any]  # Length-sorted texts, and a batch size.


def pipeline_peer() -> Peer:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    pipeline = transformers.pipeline("text-classification", PEER, model_kwargs={"num_labels": 3}, device="cpu")
    return lambda texts, size: pipeline(texts, batch_size=size, truncation=True)


def int8_peer(threads: int) -> Peer:
    """The same network as ONNX Runtime's own tools make it: exported, fused, and dynamically quantised."""
    from predict import load_onnxruntime

    onnxruntime = load_onnxruntime()
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    tokenizer = transformers.AutoTokenizer.from_pretrained(PEER)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        PEER, num_labels=3, attn_implementation="eager"
    )
    names = ["input_ids", "attention_mask", "token_type_ids"]
    sample = tokenizer(["a short text", "a rather longer text"], padding=True, return_tensors="pt")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    with tempfile.TemporaryDirectory() as folder:
        plain, small = str(Path(folder, "plain.onnx")), str(Path(folder, "int8.onnx"))
        axes = {name: {0: "rows", 1: "tokens"} for name in names}
        inputs = tuple(sample[name] for name in names)
        torch.onnx.export(model, inputs, plain, input_names=names, dynamic_axes=axes, dynamo=False, opset_version=17)
        fused = optimize_model(plain, "bert", model.config.num_attention_heads, model.config.hidden_size, opt_level=0)
        print("the int8 peer's fused operators:", fused.get_fused_operator_statistics(), file=sys.stderr)
        fused.save_model_to_file(plain)
        quantize_dynamic(plain, small, extra_options={"DefaultTensorType": 1})
        session = onnxruntime.InferenceSession(small, options, providers=["CPUExecutionProvider"])

    def run(texts: list[str], size: int) -> list[Any]:
        batches = (texts[at : at + size] for at in range(0, len(texts), size))
        inputs = (tokenizer(batch, padding=True, truncation=True, return_tensors="np") for batch in batches)
        return [session.run(None, dict(batch)) for batch in inputs]

    return run


if __name__ == "__main__":
    print(pipeline_peer()(sys.argv[1:], 1), flush=True)
