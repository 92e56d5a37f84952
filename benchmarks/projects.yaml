# Training commands of released packages, as their own docs give them. `projects.py` makes the data and the models' configs.
# `attempts` counts the calls that it took to get a right verdict, and `first` says what the first one gave if that was
# something else. Both stay as they were first measured. A `source` is a script that a project publishes outside its package.
trl-sft:
  attempts: 1
  with: [trl]
  command: >-
    trl sft --accelerate_config zero3 --num_processes 2 --model_name_or_path /models/8b --dataset_name /data/texts
    --output_dir /scratch/out --save_steps 500
trl-dpo:
  attempts: 1
  with: [trl]
  command: >-
    trl dpo --accelerate_config fsdp2 --num_processes 2 --model_name_or_path /models/8b --dataset_name /data/pairs
    --output_dir /scratch/out --per_device_train_batch_size 2 --use_peft
trl-reward:
  attempts: 1
  with: [trl]
  command: >-
    trl reward --accelerate_config multi_gpu --num_processes 2 --model_name_or_path /models/8b --dataset_name /data/pairs
    --output_dir /scratch/out
llama-factory-sft:
  attempts: 1
  with: [llamafactory]
  command: >-
    llamafactory-cli train --model_name_or_path /models/8b --stage sft --do_train --finetuning_type lora --bf16
    --dataset answers --dataset_dir /data/registry --template default --output_dir /scratch/out --report_to none
    --per_device_train_batch_size 2 --gradient_accumulation_steps 2
llama-factory-dpo:
  attempts: 1
  with: [llamafactory]
  command: >-
    llamafactory-cli train --model_name_or_path /models/8b --stage dpo --do_train --finetuning_type lora --bf16
    --dataset ranked --dataset_dir /data/registry --template default --output_dir /scratch/out --report_to none
    --per_device_train_batch_size 2
ms-swift-sft:
  attempts: 1
  with: [ms-swift]
  command: >-
    env NPROC_PER_NODE=2 swift sft --model /models/8b --model_type llama --template llama --dataset /data/chats/train.jsonl
    --tuner_type lora --torch_dtype bfloat16 --per_device_train_batch_size 2 --gradient_accumulation_steps 2
    --output_dir /scratch/out
openrlhf-sft:
  attempts: 1
  with: [openrlhf]
  command: >-
    deepspeed --module openrlhf.cli.train_sft --model.model_name_or_path /models/8b --data.dataset /data/pairs/train.jsonl
    --data.input_key prompt --data.output_key chosen --train.batch_size 8 --train.micro_batch_size 2 --train.max_epochs 1
    --ds.zero_stage 2 --ds.packing_samples --ckpt.output_dir /scratch/out
openrlhf-dpo:
  attempts: 1
  with: [openrlhf]
  command: >-
    deepspeed --module openrlhf.cli.train_dpo --model.model_name_or_path /models/8b --data.dataset /data/pairs/train.jsonl
    --data.prompt_key prompt --train.batch_size 8 --train.micro_batch_size 2 --train.max_epochs 1 --ds.zero_stage 3
    --ckpt.output_dir /scratch/out
verl-sft:
  attempts: 3
  first: an error that named uvicorn and fastapi, which verl imports and does not require
  with: [verl, uvicorn, fastapi]
  command: >-
    torchrun --standalone --nproc_per_node 2 -m verl.trainer.sft_trainer model.path=/models/8b
    data.train_files=/data/chats.parquet data.train_batch_size=8 trainer.total_epochs=1 trainer.logger=console
    trainer.default_local_dir=/scratch/out
axolotl-sft:
  attempts: 1
  with: [axolotl]
  command: axolotl train axolotl.yaml
torchtune-sft:
  attempts: 5
  first: an error that named torchao, which torchtune imports and does not require
  with: [torchtune, torchao==0.13.0]
  command: >-
    tune run --nproc_per_node 2 full_finetune_distributed --config llama3_2/1B_full tokenizer.path=/models/tiny/tokenizer.model
    checkpointer.checkpoint_dir=/models/tiny checkpointer.model_type=LLAMA3 output_dir=/scratch/out
    model._component_=torchtune.models.llama3.llama3 model.vocab_size=128256 model.num_layers=2 model.num_heads=4
    model.num_kv_heads=2 model.embed_dim=64 model.intermediate_dim=128 model.max_seq_len=2048
    dataset._component_=torchtune.datasets.text_completion_dataset dataset.source=json
    dataset.data_files=/data/texts/train.jsonl
lightning:
  attempts: 1
  with: [lightning]
  command: python {examples}/regression.py
sentence-transformers:
  attempts: 1
  with: [sentence-transformers]
  command: torchrun --nproc-per-node 2 {examples}/embeddings.py /models/8b /data/pairs
timm:
  attempts: 2
  first: stopped after six minutes, since convolutions in fp16 were that slow on the CPU
  with: [timm]
  source: {repository: huggingface/pytorch-image-models, tag: v1.0.28, files: [train.py]}
  command: >-
    torchrun --nproc-per-node 2 train.py --data-dir /data/images --model resnet18 --num-classes 4 --img-size 64
    --batch-size 8 --epochs 2 --workers 1 --amp --output /scratch/out
diffusers:
  attempts: 1
  with: [diffusers]
  source:
    repository: huggingface/diffusers
    tag: v0.40.0
    files: [examples/text_to_image/train_text_to_image_lora.py, examples/text_to_image/requirements.txt]
  command: >-
    accelerate launch --multi_gpu --num_processes 2 train_text_to_image_lora.py --pretrained_model_name_or_path /models/sd
    --train_data_dir /data/images/train --resolution 128 --train_batch_size 2 --max_train_steps 12 --checkpointing_steps 6
    --mixed_precision fp16 --output_dir /scratch/out
