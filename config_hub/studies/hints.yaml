# Every hint against none, on GPT-2 124M. Give it the Pile with --data.path.
# Source: trainit's experiment (github.com/Luca-Mezger/trainit).
# Differences: learning rates are tuned, starting from trainit's, and runs are repeated over seeds.
# Hints 2 and 3 are hint 1, and so is hint 4 at a beta3 of 0.5. Hint 17 is hint 16.
title: Hint methods
config: trainit/gpt2-124m
base:
  optimizer: oftrl
  optim.beta3: 0.5
confirm_best: 4
arms:
  18 none: {optim.hint_method: 18}  # the first arm is the baseline. This one is Adam, with trainit's eps_root
  0 gradient: {optim.hint_method: 0}
  1 ema: {optim.hint_method: 1}
  5 mean: {optim.hint_method: 5}
  6 geometric: {optim.hint_method: 6}
  7 harmonic: {optim.hint_method: 7}
  8 rms: {optim.hint_method: 8}
  9 log: {optim.hint_method: 9}
  10 tanh: {optim.hint_method: 10}
  11 growing: {optim.hint_method: 11}
  12 growing_soft: {optim.hint_method: 12}
  13 doubled: {optim.hint_method: 13}
  14 sum: {optim.hint_method: 14}
  15 damped_sum: {optim.hint_method: 15}
  16 update_blend: {optim.hint_method: 16}
  19 rescaled_update: {optim.hint_method: 19}
  20 update: {optim.hint_method: 20}
  cheating: {optim.hint_method: cheating}
