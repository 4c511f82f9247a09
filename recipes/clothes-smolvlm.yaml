# SmolVLM 256M learns to name clothes in small photographs. A CPU will do.
#
# First write the data with: python recipes/clothes/make_data.py

model:
  pretrained_model_name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
  lora: {}
  processor_kwargs:                      # these photographs are tiny, so 16 tokens are enough for one
    do_image_splitting: false
    size: {longest_edge: 256}
    max_image_size: {longest_edge: 256}
    image_seq_len: 16

train_loader:
  dataset:
    path: clothes/train.jsonl            # {"image": "train/0.png", "prompt": ..., "response": ...} rows
    system: "Answer with one word: T-shirt, Trousers, Pullover, Dress, Coat, Sandal, Shirt, Sneaker, Bag or Boot."
eval_loader:
  dataset: {path: clothes/test.jsonl}

max_duration: 3ep
global_train_batch_size: 16
optimizer: {lr: 1.0e-3}
scheduler: {name: cosine_with_warmup, t_warmup: 0.05dur}
