"""Embeds sentences with MiniLM, an ONNX model, and ranks them by their likeness to a question.

    pip install '.[examples]'
    python examples/embed_sentences.py

The first run downloads the model (90 MB) from Hugging Face.
"""

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import CompiledTokenizer, Padding, Tokenizer

import tilert

MODEL = "Xenova/all-MiniLM-L6-v2"
QUESTION = "What is the man having for lunch?"
SENTENCES = [
    "The train to Lyon leaves at noon.",
    "A man is playing the guitar.",
    "He is eating a cheese sandwich.",
    "Matrix products take most of the time.",
]


def embed(
    session: tilert.Session, tokenizer: CompiledTokenizer, sentences: list[str]
) -> np.ndarray:
    """A vector of length 1 for each sentence: the mean over its tokens."""
    encodings = tokenizer.encode_batch(sentences, padding=Padding())  # to the longest
    mask = np.array([encoding.attention_mask for encoding in encodings])
    inputs = {
        "input_ids": [encoding.ids for encoding in encodings],
        "token_type_ids": [encoding.type_ids for encoding in encodings],
        "attention_mask": mask,
    }
    tokens = session.run(inputs)["last_hidden_state"]
    sums = (tokens * mask[..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main() -> None:
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    with tilert.Session(hf_hub_download(MODEL, "onnx/model.onnx")) as session:
        vectors = embed(session, tokenizer, [QUESTION, *SENTENCES])

    print(QUESTION)
    likeness = vectors[1:] @ vectors[0]
    for index in np.argsort(-likeness):
        print(f"{likeness[index]:6.3f}  {SENTENCES[index]}")


if __name__ == "__main__":
    main()
