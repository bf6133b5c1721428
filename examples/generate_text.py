"""Answers a question with SmolLM2-135M-Instruct, a token at a time.

    pip install '.[examples]' optimum-onnx
    optimum-cli export onnx --model HuggingFaceTB/SmolLM2-135M-Instruct smollm2
    python examples/generate_text.py smollm2 "Why is the sky blue?"

The cache of keys and values is longer at every step, and one plan serves all those shapes.
"""

import sys
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import tilert

MAX_TOKENS = 100

folder, question = Path(sys.argv[1]), sys.argv[2]
tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
prompt = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
tokens, answer = tokenizer.encode(prompt).ids, []

with tilert.Session(folder / "model.onnx") as session:
    cache = {
        port.name: np.empty((1, port.shape[1], 0, port.shape[3]), port.dtype)
        for port in session.inputs
        if port.name.startswith("past_key_values")
    }
    seen = shown = 0
    for _ in range(MAX_TOKENS):
        positions = np.arange(seen, seen := seen + len(tokens))
        step = {"input_ids": [tokens], "position_ids": [positions], "attention_mask": [[1] * seen]}
        outputs = session.run(step | cache)
        cache = {name: outputs[name.replace("past_key_values", "present")] for name in cache}
        tokens = [int(outputs["logits"][0, -1].argmax())]
        if tokens[0] == tokenizer.token_to_id("<|im_end|>"):
            break
        answer += tokens
        # A token may end within a character, which is shown once the next has completed it.
        text = tokenizer.decode(answer).rstrip("\N{REPLACEMENT CHARACTER}")
        print(text[shown:], end="", flush=True)
        shown = len(text)
print()
