# What users may rely on. Add to it; never remove or rename.
check-optimizer: [--help, --compile]
pretrain: [--eval.tasks, --eval.include_path, --eval.task_limit,
  --mirror, --eval.shuffle, --data.token_dtype, --size, --derive_defaults, --kernel, --bf16_activations, --fp8,
  --optim.hint_args, --optim.groups, --optim.cooldown_steps, --optim.cooldown_shape, --allow_code_change,
  --log.diagnostics_per_layer, --model_backend, --model_factory, --revision, --trust_remote_code, --data.special_tokens,
  --help, --config, --print_config, --model_name, --model_config, --tokenizer_dir, --out_dir, --resume, --fresh_optimizer,
  --reset_data_position, --precision, --accelerator, --devices, --num_nodes, --strategy, --shard_size, --tensor_parallel,
  --pipeline_parallel, --pipeline_schedule,
  --gradient_predivide, --compile, --seed, --deterministic, --logger_name, --initial_checkpoint_dir, --train.save_interval,
  --train.log_interval, --train.global_batch_size, --train.micro_batch_size, --train.lr_warmup_steps, --train.epochs,
  --train.max_tokens, --train.max_steps, --train.max_seq_length, --train.tie_embeddings, --train.max_samples, --train.max_time,
  --train.lr_warmup_fraction, --train.lr_warmup_samples, --train.lr_decay_steps, --train.lr_decay_samples, --train.batch_ramp,
  --train.activation_checkpointing, --train.goldfish_k, --train.round_steps, --train.keep_checkpoints, --train.save_in_background,
  --train.skip_steps, --train.stall_timeout, --train.max_skipped_steps, --optim.name, --optim.learning_rate,
  --optim.min_lr, --optim.embedding_lr_ratio, --optim.head_lr_ratio, --optim.weight_decay, --optim.beta1, --optim.beta2,
  --optim.max_norm, --optim.skip_above_max_norm, --optim.schedule, --optim.decay_power, --optim.decay_fraction, --optim.beta3,
  --optim.eps, --optim.eps_root, --optim.hint_method, --optim.cheat_batch, --optim.random_scaling, --optim.state_bits,
  --optim.lr_scaling, --optim.reference_batch_size, --optim.init_args, --data.path, --data.val_path, --data.split,
  --data.format, --data.text_column, --data.encoding, --data.quoted, --data.shuffle, --data.cache_dir, --eval.interval,
  --eval.max_iters, --eval.initial_validation, --eval.final_validation, --eval.max_samples, --eval.part, --eval.max_new_tokens,
  --eval.keep_best, --eval.patience, --log.project, --log.run, --log.group, --log.diagnostics_interval,
  --loss_scale.initial, --loss_scale.floor, --loss_scale.window, --loss_scale.applies_to, --guard.enabled, --guard.window,
  --guard.threshold, --guard.patience, --guard.max_rollbacks, --guard.lr_factor, --federated.weighting, --federated.outer_optimizer,
  --federated.outer_learning_rate, --federated.outer_momentum]
finetune: [--eval.tasks, --eval.include_path, --eval.task_limit, --objective.name, --objective.beta, --objective.gamma,
  --mirror, --eval.shuffle, --data.token_dtype, --kernel, --bf16_activations, --fp8,
  --optim.hint_args, --optim.groups, --optim.cooldown_steps, --optim.cooldown_shape, --allow_code_change,
  --log.diagnostics_per_layer, --data.chat_template, --data.template_date, --data.parse_special_tokens,
  --model_backend, --model_factory, --revision, --trust_remote_code, --data.special_tokens,
  --help, --config, --print_config, --model_name, --model_config, --tokenizer_dir, --out_dir, --resume, --fresh_optimizer,
  --reset_data_position, --precision, --accelerator, --devices, --num_nodes, --strategy, --shard_size, --tensor_parallel,
  --pipeline_parallel, --pipeline_schedule,
  --gradient_predivide, --compile, --seed, --deterministic, --logger_name, --checkpoint_dir, --quantize, --train.save_interval,
  --train.log_interval, --train.global_batch_size, --train.micro_batch_size, --train.lr_warmup_steps, --train.epochs,
  --train.max_tokens, --train.max_steps, --train.max_seq_length, --train.tie_embeddings, --train.max_samples, --train.max_time,
  --train.lr_warmup_fraction, --train.lr_warmup_samples, --train.lr_decay_steps, --train.lr_decay_samples, --train.batch_ramp,
  --train.activation_checkpointing, --train.goldfish_k, --train.round_steps, --train.keep_checkpoints, --train.save_in_background,
  --train.skip_steps, --train.stall_timeout, --train.max_skipped_steps, --optim.name, --optim.learning_rate,
  --optim.min_lr, --optim.embedding_lr_ratio, --optim.head_lr_ratio, --optim.weight_decay, --optim.beta1, --optim.beta2,
  --optim.max_norm, --optim.skip_above_max_norm, --optim.schedule, --optim.decay_power, --optim.decay_fraction, --optim.beta3,
  --optim.eps, --optim.eps_root, --optim.hint_method, --optim.cheat_batch, --optim.random_scaling, --optim.state_bits,
  --optim.lr_scaling, --optim.reference_batch_size, --optim.init_args, --data.path, --data.val_path, --data.split,
  --data.format, --data.text_column, --data.encoding, --data.quoted, --data.shuffle, --data.cache_dir, --data.shape, --data.columns,
  --data.answer_form, --data.prompt_style, --data.mask_prompt, --eval.interval, --eval.max_iters, --eval.initial_validation,
  --eval.final_validation, --eval.max_samples, --eval.part, --eval.max_new_tokens, --eval.keep_best, --eval.patience,
  --log.project, --log.run, --log.group, --log.diagnostics_interval, --loss_scale.initial, --loss_scale.floor,
  --loss_scale.window, --loss_scale.applies_to, --guard.enabled, --guard.window, --guard.threshold, --guard.patience,
  --guard.max_rollbacks, --guard.lr_factor, --federated.weighting, --federated.outer_optimizer, --federated.outer_learning_rate,
  --federated.outer_momentum, --lora.r, --lora.alpha, --lora.dropout, --lora.query, --lora.key, --lora.value,
  --lora.projection, --lora.mlp, --lora.head]
plan: [--simulate, --layouts, --network_gbps, --help, --json, --at, --gpu, --mfu, --corpus_tokens, --plot, --gpu_memory]
prepare: [--eval.tasks, --eval.include_path, --eval.task_limit,
  --mirror, --eval.shuffle, --data.token_dtype, --size, --derive_defaults, --kernel, --bf16_activations, --fp8,
  --optim.hint_args, --optim.groups, --optim.cooldown_steps, --optim.cooldown_shape, --allow_code_change,
  --log.diagnostics_per_layer, --model_backend, --model_factory, --revision, --trust_remote_code, --data.special_tokens,
  --help, --config, --print_config, --model_name, --model_config, --tokenizer_dir, --out_dir, --resume, --fresh_optimizer,
  --reset_data_position, --precision, --accelerator, --devices, --num_nodes, --strategy, --shard_size, --tensor_parallel,
  --pipeline_parallel, --pipeline_schedule,
  --gradient_predivide, --compile, --seed, --deterministic, --logger_name, --initial_checkpoint_dir, --train.save_interval,
  --train.log_interval, --train.global_batch_size, --train.micro_batch_size, --train.lr_warmup_steps, --train.epochs,
  --train.max_tokens, --train.max_steps, --train.max_seq_length, --train.tie_embeddings, --train.max_samples, --train.max_time,
  --train.lr_warmup_fraction, --train.lr_warmup_samples, --train.lr_decay_steps, --train.lr_decay_samples, --train.batch_ramp,
  --train.activation_checkpointing, --train.goldfish_k, --train.round_steps, --train.keep_checkpoints, --train.save_in_background,
  --train.skip_steps, --train.stall_timeout, --train.max_skipped_steps, --optim.name, --optim.learning_rate,
  --optim.min_lr, --optim.embedding_lr_ratio, --optim.head_lr_ratio, --optim.weight_decay, --optim.beta1, --optim.beta2,
  --optim.max_norm, --optim.skip_above_max_norm, --optim.schedule, --optim.decay_power, --optim.decay_fraction, --optim.beta3,
  --optim.eps, --optim.eps_root, --optim.hint_method, --optim.cheat_batch, --optim.random_scaling, --optim.state_bits,
  --optim.lr_scaling, --optim.reference_batch_size, --optim.init_args, --data.path, --data.val_path, --data.split,
  --data.format, --data.text_column, --data.encoding, --data.quoted, --data.shuffle, --data.cache_dir, --eval.interval,
  --eval.max_iters, --eval.initial_validation, --eval.final_validation, --eval.max_samples, --eval.part, --eval.max_new_tokens,
  --eval.keep_best, --eval.patience, --log.project, --log.run, --log.group, --log.diagnostics_interval,
  --loss_scale.initial, --loss_scale.floor, --loss_scale.window, --loss_scale.applies_to, --guard.enabled, --guard.window,
  --guard.threshold, --guard.patience, --guard.max_rollbacks, --guard.lr_factor, --federated.weighting, --federated.outer_optimizer,
  --federated.outer_learning_rate, --federated.outer_momentum]
compare: [--help, --config, --out_dir, --runs_dir, --workers, --estimate]
evaluate: [--tasks, --include_path, --num_fewshot, --apply_chat_template,
  --model_backend, --model_factory, --revision, --trust_remote_code,
  --help, --data.path, --data.split,
  --tokenizer_dir, --base, --model_name, --json, --eval.part, --eval.max_samples, --train.max_seq_length,
  --train.micro_batch_size]
generate: [--model_backend, --model_factory, --revision, --trust_remote_code,
  --help, --tokenizer_dir, --base, --model_name, --prompt, --input, --system, --prompt_style, --max_new_tokens,
  --temperature, --top_k, --top_p, --seed]
export: [--model_backend, --model_factory, --revision, --trust_remote_code,
  --help, --tokenizer_dir, --base, --model_name, --format, --dtype]
chat: [--model_backend, --model_factory, --revision, --trust_remote_code, --help, --tokenizer_dir, --base, --model_name,
  --system, --prompt_style, --max_new_tokens, --temperature, --top_k, --top_p, --seed]
cache: [--help, --data.cache_dir, --prune]
presets: [--help]
preset names: [pretrain/speedrun-optimizer-track, pretrain/bigscience-tr10-pipeline,
  finetune/default, finetune/gpt2-mcq-federated, finetune/gpt2-mcq, finetune/qwen2.5-7b-instruct-full, finetune/qwen2.5-7b-instruct-lora, finetune/qwen2.5-7b-instruct-qlora,
  finetune/qwen2.5-7b-full, finetune/qwen2.5-7b-lora,
  finetune/qwen2.5-7b-qlora, finetune/smollm2-135m-full, finetune/smollm2-135m-lora, finetune/smollm2-135m-qlora, pretrain/bigscience-tr10,
  pretrain/default, pretrain/opt-1.3b, pretrain/opt-125m, pretrain/opt-175b, pretrain/opt-6.7b, pretrain/pythia-14m, pretrain/tinyllama,
  studies/accumulation-cpu, studies/accumulation, studies/batch-sizes-cpu, studies/batch-sizes, studies/cheating-cpu,
  studies/cheating, studies/ftrl-cpu, studies/ftrl, studies/hints-cpu, studies/hints, trainit/gpt2-124m, trainit/gpt2-tiny]
optim: [OSoap, ContractError, hint_state, AOFTRL, AOOMD, EG, FTRL, O2NC, OFTRL, OGD, OMD, OOMD, HintOverflowError, Muon, OMuon, Optimistic, random_scale,
  scaled_step]
# Python names by module, each with the parameters that must come first in its signature.
python:
  pretrain: [pretrain(args), build_task(args folder)]
  finetune: [finetune(args), build_task(args folder)]
  optimist: [__version__]
  optimist.cli.arguments: [parse(words command description schema)]
  optimist.cli.schema: [PRETRAIN, FINETUNE]
  optimist.cli.main: [main(words)]
  optimist.errors: [RunError, DivergedError]
  optimist.engine.records: [read_records(path), METRICS_FILE, EVENTS_FILE]
  optimist.engine.gpus: [GPUS]
  optimist.engine.speed: [peak_memory(device)]
  optimist.engine.launch: [keep_freed_memory(), launched(args)]
  optimist.engine.claiming: [claimed_folder(fabric args recipe)]
  optimist.engine.loop: [Loop(fabric args folder task)]
  optimist.engine.task: [Outcome(out_dir step validation best stopped_by), Outcome.val_loss]
  optimist.data.tokenizer: [Tokenizer(folder), Tokenizer.named, Tokenizer.chat_template, Tokenizer.check_fits,
    Tokenizer.encode, Tokenizer.encode_all, Tokenizer.decode, Tokenizer.save, Tokenizer.spelling,
    train_tokenizer(sources vocab_size cache)]
  optimist.data.sources: [standard_library()]
  optimist.data.corpus: [load_corpus(args vocab_size checkpoint)]
  optimist.data.stream: [Batch(inputs targets tokens sequences), Batch.target_count, Stream(samples seed name shuffled),
    Stream.batch, Stream.index, Windows(tokens length keep_tail goldfish_k), Windows.batch]
  optimist.data.examples: [Examples(samples goldfish_k), Examples.batch]
  optimist.model.catalog: [named_fields(name)]
  optimist.model.config: [make_config(fields tokenizer_size)]
  optimist.model.weights: [build_model(config length seed checkpoint), empty_model(config length),
    load_as_trained(folder length device dtype base)]
  optimist.model.finding: [find_checkpoint(name option cache model_name)]
  optimist.model.sampling: [continue_ids(model prompt max_new_tokens eos_id vocab_size temperature top_k top_p seed)]
  optimist.model.loss: [head_loss(hidden head targets)]
  optimist.cli.planning: [forecast(args gpu mfu corpus_tokens steps)]
  args: [CONFIG_FORMAT_VERSION, DEFAULT_WARMUP_STEPS, WARMUP_UNITS, DECAY_UNITS, LENGTH_LIMITS, LORA_TARGETS,
    COLUMN_ROLES, UsageError(message option), TrainArgs, TrainArgs.batch_size, TrainArgs.gradient_accumulation_iters,
    TrainArgs.skips, TrainArgs.global_batch_size_after, OptimArgs, OptimArgs.passes_per_step, OptimArgs.rates, DataArgs,
    DataArgs.mixture, DataArgs.split_weights, ExampleArgs, LoraArgs, FederatedArgs, GuardArgs, EvalArgs,
    EvalArgs.best_metric, LogArgs, LossScaleArgs, RunArgs, RunArgs.check_ranks, RunArgs.validation_samples,
    RunArgs.starting_weights, RunArgs.can_shard, PretrainArgs, PretrainArgs.starting_weights, FinetuneArgs,
    FinetuneArgs.starting_weights, FinetuneArgs.can_shard, ceil_div(dividend divisor), split_evenly(samples parts),
    micro_batches(samples rank ranks micro_batch_size)]
  optimist.console: [PLAIN_LINE_SECONDS, muted(mute), saying_to_stderr(there), say(message), warn(message),
    printable(text), quoted(text), count(number), plural(number noun), ProgressBar(title total done as_percentage)]
  optimist.study.figures: [PANELS_ACROSS, STYLE, loss_curves(results), rate_sensitivity(results), hint_quality(results),
    styled()]
  optim.base: [Group, FUSE_FROM_PARAMETERS, HintOverflowError, root(x c), O2NC(params defaults fused state_bits)]
  optim.bundles: [ELEMENTS_IN_A_BUNDLE, FEWEST_IN_A_FULL_BUNDLE, bundles(tensors key elements), joined(tensors flat),
    parts(whole like), write_back(whole tensors)]
  optim.catalog: [SETTINGS, Entry(class_path settings betas init_args beta1_argument), OPTIMIZERS, find_optimizer(name),
    users_code(name hint_method)]
  optim.ftrl: [FTRL(params lr betas eps eps_root weight_decay), EG(params lr betas eps eps_root weight_decay)]
  optim.fusion: [missing_compiler(), Fused(function description)]
  optim.hints: [INPUTS, Hint(name formula numbers bounded first_step), NONE, CHEATING, HINTS, find_hint(method)]
  optim.kernel: [Fields(values), Rule, HINT_SLOTS, Variant(rule hint number_names switches writes_state), kernel_for]
  optim.mirror_descent: [OMD(params lr beta1 mu weight_decay), OGD(params lr beta1 eps eps_root weight_decay),
    OOMD(params lr beta1 beta3 hint_method weight_decay), AOOMD(params lr betas beta3 hint_method)]
  optim.muon: [NEWTON_SCHULZ, NEWTON_SCHULZ_STEPS, ADAM_UPDATE_RMS, ELEMENTS_IN_A_STACK,
    orthogonalize(matrices allows_bf16), Orthogonalizing(params defaults fused state_bits), OMuon(params lr betas),
    Muon(params lr betas eps eps_root weight_decay)]
  optim.oftrl: [OFTRL(params lr betas beta3 hint_method eps eps_root weight_decay),
    AOFTRL(params lr betas beta3 hint_method eps eps_root weight_decay correlation c)]
  optim.optimistic: [HintMethod, Optimistic(params defaults hint_method)]
  optim.plugins: [names_a_file(reference), load(reference)]
  optim.quantization: [BLOCK_SIZE, pack(value squared), unpack(codes scales squared)]
  optim.scaling: [random_scale(kind seed step), scaled_step(optimizer scale)]
  optim.schedules: [Schedule(peak floor warmup horizon shape power decay_fraction)]
  optim.shards: [Unsharded(), tensor_norms(tensors)]
