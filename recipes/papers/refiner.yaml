# honesty-train run refiner --model.model_name_or_path=MODEL --data.train=FILE --data.passage=SOLUTION_COLUMN
# REFINER (Paul et al., 2024): train a critic on worked solutions with a corrupted step; the base model then answers with it.
# Departures: LoRA; corruption by rule alone; the generator is not trained with the critic.
extends: untrained
prompt: {passages: false, leading_space: false}
rounds:
  critic: {builder: corrupted_steps, auxiliary: true, share: 0.75}
  warmup: {builder: answers}
evaluate:
  systems:
    step_by_step: {model: base, answering: step_by_step}
    refiner: {model: base, answering: {name: refiner, critic: critic}}
