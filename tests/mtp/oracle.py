"""Multi-token prediction as DeepSeek-V3's report defines it, from transformers' layers, one sequence at a time."""

import torch
from torch import nn

from tests.models import oracle
from tests.models.files.support import republished, stored

# Where vLLM looks for a layer and for the modules around it: enorm, hnorm, the projection and the last norm.
_DEEPSEEK = (
    "model.layers.{number}",
    ["model.layers.{number}." + each for each in ("enorm", "hnorm", "eh_proj", "shared_head.norm")],
)
_QWEN = "mtp.layers.{index}", ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"]


class WithMtp:
    """A saved model and `count` further layers in float64, random until `load` reads them."""

    def __init__(self, folder, count):
        self.model = oracle.load(folder, torch.float64)
        config, base = self.model.config, self.model.model
        self.qwen = config.model_type.startswith("qwen")
        layer_name, joint_names = _QWEN if self.qwen else _DEEPSEEK
        self.modules, self.layers, size = {}, [], config.hidden_size
        for index in range(count):
            numbers = {"index": index, "number": config.num_hidden_layers + index}
            enorm, hnorm, norm = (type(base.norm)(size, config.rms_norm_eps) for _ in range(3))
            # In these configs the last layer has full attention, and experts if any layer has.
            layer = type(base.layers[-1])(config, config.num_hidden_layers - 1)
            built = [enorm, hnorm, nn.Linear(2 * size, size, bias=False), norm, layer]
            names = [name.format(**numbers) for name in (*joint_names, layer_name)]
            self.layers.append([self.modules.setdefault(*each).double() for each in zip(names, built, strict=True)])
        torch.manual_seed(1)
        for name, tensor in self.tensors().items():
            gain = tensor.dim() == 1 and name.endswith(".weight") and not self.qwen
            tensor.copy_(gain + 0.1 * torch.randn_like(tensor))

    def tensors(self, fused=False):
        """Views of the further layers' weights, under their published names."""
        whole = {
            f"{at}.{name}": each for at, module in self.modules.items() for name, each in module.state_dict().items()
        }
        return whole if fused else _with_single_experts(whole)

    def load(self, tensors):
        for name, tensor in self.tensors(any("experts.down_proj" in name for name in tensors if "mtp" in name)).items():
            tensor.copy_(tensors[name])
        return self

    def losses(self, samples, depths, detach=False):
        """The main loss, and then each depth's."""
        base, terms = self.model.model, [[] for _ in range(depths + 1)]
        for ids, scored in oracle.sequences(samples):
            hidden = base(input_ids=ids[None, :-1], use_cache=False).last_hidden_state
            for depth in range(min(depths + 1, len(ids) - 1)):
                if depth:
                    embedded = base.embed_tokens(ids[None, depth:-1])
                    hidden = self._next(depth, embedded.detach() if detach else embedded, hidden[:, :-1])
                losses = nn.functional.cross_entropy(self.model.lm_head(hidden[0]), ids[depth + 1 :], reduction="none")
                terms[depth].append(losses[scored[depth:]])
        return [torch.cat(each).mean() for each in terms]

    def _next(self, depth, embedded, hidden):
        enorm, hnorm, projection, norm, layer = self.layers[(depth - 1) % len(self.layers)]
        hidden, length = projection(torch.cat([enorm(embedded), hnorm(hidden)], dim=-1)), hidden.shape[1]
        positions = torch.arange(length)[None]
        axes = positions.expand(3, 1, -1) if self.model.config.model_type.startswith("qwen3_5") else positions
        mask = torch.full((1, 1, length, length), -torch.inf, dtype=hidden.dtype).triu(1)
        rotary = self.model.model.rotary_emb(hidden, axes)
        return norm(layer(hidden, attention_mask=mask, position_ids=positions, position_embeddings=rotary))

    def gradients(self):
        parameters = dict(self.model.named_parameters())
        for at, module in self.modules.items():
            parameters |= dict(module.named_parameters(at))
        return _with_single_experts({name: each.grad for name, each in parameters.items()})


def _with_single_experts(tensors):
    single = {}
    for name, tensor in tensors.items():
        parent, _, leaf = name.rpartition(".")
        if not parent.endswith(".experts"):
            single[name] = tensor
            continue
        projections = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else ("down_proj",)
        for index, expert in enumerate(tensor):
            parts = zip(projections, expert.chunk(len(projections)), strict=True)
            single |= {f"{parent}.{index}.{projection}.weight": part for projection, part in parts}
    return single


def publish(source, folder, count=1, fused=False):
    """A copy of a model with `count` random layers, as its makers would store them."""
    model, tensors = WithMtp(source, count), stored(source)
    more = {name: tensor.float() for name, tensor in model.tensors(fused).items()}
    config = model.model.config
    for index in range(0 if model.qwen else count):
        layer = f"model.layers.{config.num_hidden_layers + index}"
        more[f"{layer}.embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
        more[f"{layer}.shared_head.head.weight"] = tensors["lm_head.weight"]
    key = "mtp_num_hidden_layers" if config.model_type.startswith("qwen3_5") else "num_nextn_predict_layers"
    return republished(source, folder, tensors | more, **{key: count})
