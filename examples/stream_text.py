"""Stream text from GPT-2, token by token."""

import common
import transformers

import fasttx


def main() -> None:
    parser = common.parser(__doc__, "openai-community/gpt2")
    parser.add_argument(
        "prompt", nargs="?", default="The lighthouse keeper opened the door and", help="the text to continue"
    )
    parser.add_argument("--tokens", type=common.positive, default=60, help="how many to add at most")
    args = parser.parse_args()
    if not args.prompt:
        common.fail("the prompt is empty")
    tokenizer = common.pretrained(transformers.AutoTokenizer, args.model)
    model = fasttx.accelerate(common.pretrained(transformers.AutoModelForCausalLM, args.model).to(common.DEVICE))
    prompt = tokenizer(args.prompt, return_tensors="pt").to(common.DEVICE)
    try:
        model.generate(
            **prompt,
            max_new_tokens=args.tokens,
            do_sample=True,
            top_p=0.9,
            streamer=transformers.TextStreamer(tokenizer),
        )
    except IndexError as error:
        common.fail(str(error))


if __name__ == "__main__":
    main()
