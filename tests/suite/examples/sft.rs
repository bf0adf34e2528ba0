//! The example `sft` on a tiny model, whose tokens are words.

use std::collections::HashMap;
use std::process::Command;

use serde_json::{Value, json};

use super::{example, number, run, start_until};
use crate::decoders::Model;
use crate::support::*;

const WORDS: &str = "? <s> </s> system user assistant think red green blue one two three four";
const CHAT: &str = "{{ bos_token }}{% for message in messages %} {{ message.role }} {{ message['content'].strip() }} </s>\n\
                    {% endfor %}{% if add_generation_prompt %} assistant{% endif %}";
/// Only the last reply has a thought, as in Qwen3.
const REWRITING: &str = "{% for message in messages %}{{ message.role }} \
                         {% if loop.last and message.role == 'assistant' %}think {% endif %}{{ message.content }} </s> \
                         {% endfor %}{% if add_generation_prompt %}assistant{% endif %}";
/// The system's message shows only while the user's is the last, as in Mistral.
const MOVING: &str = "{% if messages[-1].role == 'user' %}{{ messages[0].content }} {% endif %}\
                      {% for message in messages[1:] %}{% if message.role == 'user' %}user {{ message.content }} assistant\
                      {% elif message.role == 'assistant' %} {{ message.content }} </s> \
                      {% else %}{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}";

fn tokenizer() -> Value {
    let words: HashMap<_, _> = WORDS.split(' ').zip(0..).collect();
    json!({"model": {"type": "WordLevel", "vocab": words, "unk_token": "?"}, "pre_tokenizer": {"type": "WhitespaceSplit"}})
}

fn model_with(template: Option<&str>) -> Result<Model> {
    let model = Model::of("Llama 3")?;
    let settings = json!({"chat_template": template, "bos_token": "<s>", "eos_token": {"content": "</s>"}});
    std::fs::write(model.0.path().join("tokenizer.json"), tokenizer().to_string())?;
    std::fs::write(model.0.path().join("tokenizer_config.json"), settings.to_string())?;
    Ok(model)
}

fn sft(model: &Model, devices: usize, data: &[u8], flags: &str) -> Result<Command> {
    std::fs::write(model.0.path().join("data"), data)?;
    let mut command = example("sft", devices, &format!("--model . --data data --eval data --tokens 24 {flags}"));
    command.current_dir(model.0.path());
    Ok(command)
}

fn conversation(turns: &[(&str, &str)]) -> String {
    json!({"messages": turns.iter().map(|(role, content)| json!({"role": role, "content": content})).collect::<Vec<_>>()}).to_string()
}

/// The mean loss of the words in capitals, with each text on its own.
fn loss_of(model: &Model, texts: &[&str]) -> Result<f64> {
    let decoder = model.decoder(&model.open(DType::F32)?)?;
    let mut losses = Vec::new();
    for text in texts {
        let token = |word: &str| WORDS.split(' ').position(|known| known == word.to_lowercase()).unwrap() as u32;
        let words: Vec<_> = text.split(' ').collect();
        let tokens = Tensor::new(vec![words.iter().copied().map(token).collect::<Vec<_>>()], &Device::Cpu)?;
        let log_probs =
            decoder.log_probs(&tokens.narrow(1, 0, words.len() - 1)?, &tokens.narrow(1, 1, words.len() - 1)?)?;
        let learned = values(&log_probs).into_iter().zip(&words[1..]).filter(|(_, word)| word.to_uppercase() == **word);
        losses.extend(learned.map(|(log_prob, _)| -log_prob));
    }
    Ok(losses.iter().sum::<f64>() / losses.len() as f64)
}

#[test]
fn it_learns_just_the_assistants_turns_under_the_models_own_template() -> Result<()> {
    let turns =
        [("system", "blue"), ("user", "one"), ("assistant", "red green"), ("user", "two"), ("assistant", "three")];
    let others = r#"{"prompt": "four ", "completion": "red", "id": 7}
                    {"text": "one two three"}"#;
    let with_others = format!("{}\n{others}", conversation(&turns));
    for (template, data, texts) in [
        (
            Some(CHAT),
            &with_others,
            &[
                "<s> system blue </s> user one </s> assistant RED GREEN </S> user two </s> assistant THREE </S>",
                "<s> user four </s> assistant RED </S>",
                "one TWO THREE </S>",
            ][..],
        ),
        (
            Some(REWRITING),
            &conversation(&turns),
            &[
                "system blue </s> user one </s> assistant THINK RED GREEN </S>",
                "system blue </s> user one </s> assistant red green </s> user two </s> assistant THINK THREE </S>",
            ],
        ),
        (
            Some(MOVING),
            &conversation(&turns),
            &["blue user one assistant RED GREEN </S> user two assistant THREE </S>"],
        ),
        (None, &others.to_string(), &["four RED </S>", "one TWO THREE </S>"]),
    ] {
        let model = model_with(template)?;
        let text = run(&mut sft(&model, 2, data.as_bytes(), "--output tuned --epochs 1")?)?;
        assert!((number(&text, "against ") - loss_of(&model, texts)?).abs() < 1e-4, "{texts:?}: {text}");
    }
    Ok(())
}

fn counting() -> String {
    let pairs = [("one", "two"), ("two", "three"), ("three", "four"), ("red", "green blue"), ("green", "blue red")];
    pairs.map(|(question, answer)| conversation(&[("user", question), ("assistant", answer)]) + "\n").concat()
}

#[test]
fn it_learns_alike_on_any_devices_and_its_export_is_the_tuned_model() -> Result<()> {
    let model = model_with(Some(CHAT))?;
    let train = |devices, flags: &str| {
        run(&mut sft(&model, devices, counting().as_bytes(), &format!("--epochs 30 --lr 0.02 {flags}"))?)
    };
    let alone = train(1, "--output alone")?;
    assert!(alone.contains("after: \"two </s>\"") && number(&alone, "\nheld-out loss ") < 0.1, "{alone}");
    let shared = train(2, "--output shared --recompute")?;
    assert!((number(&shared, "\nheld-out loss ") - number(&alone, "\nheld-out loss ")).abs() < 2e-3, "{shared}");

    let sharded = train(3, "--output sharded --sharded --offload --checkpoint run")?;
    assert!((number(&sharded, "\nheld-out loss ") - number(&alone, "\nheld-out loss ")).abs() < 2e-3, "{sharded}");

    let adapted = train(2, "--output adapted --lora 4")?;
    assert!(number(&adapted, "\nheld-out loss ") < number(&adapted, "against ") / 2.0, "{adapted}");
    assert!(model.0.path().join("adapted/adapter/adapter_config.json").exists());
    let mut again =
        example("sft", 1, "--model ./adapted --data data --eval data --output again --tokens 24 --epochs 1");
    let again = run(again.current_dir(model.0.path()))?;
    assert!((number(&again, "against ") - number(&adapted, "\nheld-out loss ")).abs() < 2e-4, "{again}");
    Ok(())
}

#[test]
fn a_killed_run_resumes_bit_for_bit_and_refuses_other_data() -> Result<()> {
    let model = model_with(Some(CHAT))?;
    let command = |name: &str, data: &str| {
        sft(
            &model,
            2,
            data.as_bytes(),
            &format!("--epochs 12 --batch 1 --eval-every 3 --lr 0.01 --output {name} --checkpoint {name}.run"),
        )
    };
    run(&mut command("unbroken", &counting())?)?;
    let mut child = start_until(&mut command("broken", &counting())?, "step 3:")?;
    child.kill()?;
    child.wait()?;
    fails(run(&mut command("broken", &counting().replace("four", "red"))?), &["other data", "--checkpoint"]);
    assert!(number(&run(&mut command("broken", &counting())?)?, "resumed after step ") >= 3.0);
    let weights = |name: &str| std::fs::read(model.0.path().join(name).join("model.safetensors"));
    assert!(weights("broken")? == weights("unbroken")?);
    Ok(())
}

#[test]
fn a_bad_line_is_an_error_with_its_number_before_any_weight_is_read() -> Result<()> {
    let model = model_with(Some(MOVING))?;
    std::fs::remove_file(model.0.path().join("model.safetensors"))?;
    let refused = conversation(&[("system", "red"), ("system", "red"), ("user", "one"), ("assistant", "two")]);
    for (line, cause) in [
        (&br#"{"text": "one"#[..], "not one whole JSON object"),
        (br#"["one"]"#, "one whole JSON object"),
        (br#"{"question": "one"}"#, "`messages`, or `prompt` and `completion`, or `text`"),
        (br#"{"text": 1}"#, "`text` must be a string"),
        (br#"{"prompt": "one", "completion": []}"#, "both be strings"),
        (br#"{"messages": [{"from": "human", "value": "one"}]}"#, "message 1 of `messages` must have a `role`"),
        (br#"{"messages": [{"role": "user", "content": null}]}"#, "`content`"),
        (br#"{"messages": [{"role": "user", "content": "one"}]}"#, "no reply"),
        (br#"{"prompt": "one", "completion": "two", "tools": "none"}"#, "`tools`"),
        (refused.as_bytes(), "roles must alternate"),
        (b"{\"text\": \"caf\xe9\"}", "not UTF-8"),
    ] {
        let data = [b"{\"text\": \"one two\"}\r\n\r\n", line].concat();
        fails(run(&mut sft(&model, 1, &data, "--output tuned")?), &["data: line 3", cause]);
    }
    fails(run(&mut sft(&model, 1, b"\n", "--output tuned")?), &["empty"]);
    fails(run(&mut sft(&model, 1, b"{\"text\": \"one two\"}", "--output .")?), &["--output", "own folder"]);
    Ok(())
}

#[test]
fn files_as_people_save_them_and_long_documents() -> Result<()> {
    let model = model_with(Some(CHAT))?;
    let summary = |data: &[u8]| {
        anyhow::Ok(
            run(&mut sft(&model, 1, data, "--output tuned --epochs 1")?)?.split("step ").next().unwrap().to_string(),
        )
    };
    let clean = counting() + "{\"text\": \"one\u{2028}two\"}\n";
    let wide: Vec<u8> =
        format!("\u{feff}{}", clean.replace('\n', "\r\n")).encode_utf16().flat_map(u16::to_le_bytes).collect();
    let expected = summary(clean.as_bytes())?;
    assert_eq!(summary(&wide)?, expected);
    assert_eq!(summary(clean.replace('\n', "\n\n\u{feff} ").as_bytes())?, expected);

    let long = "one ".repeat(60);
    let text = summary(
        format!("{}\n{}", json!({"text": long}), conversation(&[("user", "two"), ("assistant", &long)])).as_bytes(),
    )?;
    assert!(text.contains("4 rows of 24, with 80 tokens to learn") && text.contains("from line 2 on"), "{text}");
    Ok(())
}

#[test]
fn gpt_takes_a_tokenizer() -> Result<()> {
    let model = model_with(None)?;
    std::fs::write(model.0.path().join("text"), "one two three four red green\n".repeat(80))?;
    let text = run(example("gpt", 2, "--tokenizer tokenizer.json --data text --steps 12 --batch 2 --lr 0.01")
        .current_dir(model.0.path()))?;
    assert!(text.contains("432 tokens to train on, 48 held out, 14 distinct"), "{text}");
    assert!(number(&text, "\nperplexity ") < number(&text, "against "), "{text}");
    Ok(())
}
