import runpy
import sys


def test_the_fine_tuning_example(tmp_path, monkeypatch, capsys):
    arguments = ["--model", "tiny", "--steps", "4", "--output", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", ["finetune_gpt2", *arguments])
    runpy.run_module("examples.finetune_gpt2", run_name="__main__")
    assert "fine-tuned for 4 steps" in capsys.readouterr().out
    assert (tmp_path / "finetuned.sfp8.safetensors").exists()
