# honesty-train run sayself --model.model_name_or_path=MODEL --data.train=FILE
# SaySelf (Xu et al., 2024): the answer, where the model's samples disagreed, and a confidence; then GRPO on that.
# Departures: LoRA; ten short answers, where they cluster a hundred chains; GRPO in place of PPO; a rule writes the
# reflection, unless you name a teacher, as in --rounds.sft.builder.teacher.model=MODEL; a wrong answer loses 1.
extends: linguistic_calibration
sample: {n: 10}
rounds:
  sft: {builder: {name: rationales}}
  rl: {reward: sayself}
