"""The training objectives: supervised fine-tuning and preference tuning."""
