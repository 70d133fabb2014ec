"""Declares which classes in `transformers.models` each patch replaces.

To support a model family, add its class names here. The probe compares the patched model with the stock model at the
start of every run, so a wrong declaration costs speed and not correctness.
"""

from dataclasses import dataclass


def _split_names(text: str) -> frozenset[str]:
    return frozenset(text.split())


@dataclass(frozen=True)
class DecoderNormNames:
    """The attribute names of a decoder layer's norms. None means that the layer has no norm at that position."""

    attention_input: str = "input_layernorm"
    attention_output: str | None = None
    mlp_input: str = "post_attention_layernorm"
    mlp_output: str | None = None


_PRE_NORMS = DecoderNormNames()
_SANDWICH_NORMS = DecoderNormNames(
    attention_output="post_attention_layernorm",
    mlp_input="pre_feedforward_layernorm",
    mlp_output="post_feedforward_layernorm",
)

# Decoder layers with Llama's structure, which run as a chain of Triton kernels.
FUSED_LAYER_NORMS = {
    "GemmaDecoderLayer": _PRE_NORMS,
    "Gemma2DecoderLayer": _SANDWICH_NORMS,
    "Gemma3DecoderLayer": _SANDWICH_NORMS,
    "GptOssDecoderLayer": _PRE_NORMS,
    "LlamaDecoderLayer": _PRE_NORMS,
    "MistralDecoderLayer": _PRE_NORMS,
    "MixtralDecoderLayer": _PRE_NORMS,
    "Qwen2DecoderLayer": _PRE_NORMS,
    "Qwen3DecoderLayer": _PRE_NORMS,
    "Qwen3MoeDecoderLayer": _PRE_NORMS,
}
# In a fused layer, these read `sliding_window` from their config. The others have it as an attribute, if at all.
WINDOW_IN_CONFIG_ATTENTIONS = _split_names("MistralAttention MixtralAttention")

# RMS norms that multiply by `1 + weight`, and whose epsilon is `eps`.
GEMMA_NORMS = _split_names("GemmaRMSNorm Gemma2RMSNorm Gemma3RMSNorm")

# RMS norms that multiply by `weight`, and whose epsilon is `variance_epsilon`.
LLAMA_NORMS = _split_names("""
    AXK1RMSNorm AXK2RMSNorm Apertus1p5TextRMSNorm ApertusRMSNorm ArceeRMSNorm AriaTextRMSNorm BailingHybridRMSNorm
    BambaRMSNorm BitNetRMSNorm BltRMSNorm ChameleonRMSNorm Cohere2MoeRMSNorm Cosmos3EdgeTextRMSNorm CwmRMSNorm
    DeepseekOcr2TextRMSNorm DeepseekOcr2VisionRMSNorm DeepseekV2RMSNorm DeepseekV32RMSNorm DeepseekV3RMSNorm
    DiffLlamaRMSNorm DogeRMSNorm Dots1RMSNorm Dots3NoteRMSNorm Emu3RMSNorm Ernie4_5RMSNorm Ernie4_5_MoeRMSNorm
    Ernie4_5_VLMoeRMSNorm EvollaRMSNorm Exaone4RMSNorm Exaone4_5_RMSNorm ExaoneMoeRMSNorm FalconH1RMSNorm
    FalconMambaRMSNorm Glm4MoeLiteRMSNorm Glm4MoeRMSNorm Glm4RMSNorm Glm4vMoeRMSNorm Glm4vMoeTextRMSNorm Glm4vRMSNorm
    Glm5NextRMSNorm Glm5NextTextRMSNorm GlmMoeDsaRMSNorm GlmOcrRMSNorm GlmRMSNorm GptOssRMSNorm
    Granite4VisionTextRMSNorm GraniteDoclingTextRMSNorm GraniteMoeHybridRMSNorm GraniteMoeRMSNorm GraniteMoeSWARMSNorm
    GraniteMoeSharedRMSNorm GraniteRMSNorm GraniteSWARMSNorm HYV3RMSNorm HYV4RMSNorm HYV4VLRMSNorm HunYuanDenseV1RMSNorm
    HunYuanMoEV1RMSNorm HunYuanVLRMSNorm HyperCLOVAXRMSNorm Idefics2RMSNorm Idefics3RMSNorm InklingRMSNorm
    InternVLVisionRMSNorm JambaRMSNorm JetMoeRMSNorm KimiLinearRMSNorm Kolibri1RMSNorm Kolibri1_1RMSNorm LagunaRMSNorm
    Lfm2MoeRMSNorm Lfm2RMSNorm Lfm3RMSNorm Lfm3VlVisionRMSNorm LightOnOcrRMSNorm LlamaRMSNorm LongcatFlashRMSNorm
    Mamba2RMSNorm MambaRMSNorm MellumRMSNorm MiMoV2FlashRMSNorm MiniCPM3RMSNorm MiniCPM5MoeRMSNorm MiniMaxM2RMSNorm
    MiniMaxRMSNorm Ministral3RMSNorm MinistralRMSNorm Mistral3RMSNorm Mistral4RMSNorm MistralLarge4RMSNorm
    MistralRMSNorm MixtralRMSNorm MllamaTextRMSNorm Molmo2RMSNorm Molmo3RMSNorm OlmoeRMSNorm Ovis2RMSNorm
    PaddleOCRRMSNorm Phi3RMSNorm Phi4MultimodalRMSNorm PixtralRMSNorm QianfanOCRVisionRMSNorm Qwen2MoeRMSNorm
    Qwen2RMSNorm Qwen2VLRMSNorm Qwen2_5OmniRMSNorm Qwen2_5_VLRMSNorm Qwen3MoeRMSNorm Qwen3OmniMoeCode2WavRMSNorm
    Qwen3OmniMoeRMSNorm Qwen3OmniMoeTextRMSNorm Qwen3OmniMoeThinkerTextRMSNorm Qwen3RMSNorm Qwen3VLMoeTextRMSNorm
    Qwen3VLTextRMSNorm SeedOssRMSNorm SmolLM3RMSNorm SolarOpenRMSNorm UnlimitedOcrTextRMSNorm YoutuRMSNorm Zamba2RMSNorm
    ZambaRMSNorm ZayaRMSNorm
""")

# MLPs that compute `down_proj(act_fn(gate_proj(x)) * up_proj(x))`.
GATED_MLPS = _split_names("""
    AXK1MLP AXK2MLP AfmoeMLP AriaSharedExpertsMLP BambaMLP BltMLP ChameleonMLP Cohere2MLP Cohere2MoeMLP CohereCompassMLP
    CohereMLP CwmMLP DeepseekOcr2TextMLP DeepseekOcr2VisionMLP DeepseekV2MLP DeepseekV32MLP DeepseekV3MLP DiffLlamaMLP
    DiffusionGemmaText4MLP DogeMLP Dots1MLP Dots3NoteTextMLP Dots3NoteVisionMLP Emu3MLP Ernie4_5MLP Ernie4_5_MoeMLP
    Ernie4_5_VLMoeMLP EvollaMLP Exaone4MLP ExaoneMoeMLP FlexOlmoMLP FlintMLP Gemma2MLP Gemma3MLP Gemma4TextMLP
    Gemma4UnifiedTextMLP Gemma4VisionMLP GemmaMLP Glm4MoeLiteMLP Glm4MoeMLP Glm4vMoeTextMLP GlmMoeDsaMLP
    Granite4VisionTextMLP GraniteDoclingTextMLP GraniteMLP GraniteSWAMLP HYV3MLP HYV4MLP HYV4VLMLP HeliumMLP HrmTextMLP
    HunYuanDenseV1MLP HunYuanMoEV1MLP HunYuanVLMLP HyperCLOVAXMLP JambaMLP KimiLinearMLP Kolibri1MLP Kolibri1_1MLP
    LagunaMLP LaraMiniMLP LlamaMLP LongcatFlashMLP MellumMLP MiMoV2FlashMLP MiniCPM3MLP MiniCPM5MoeMLP Ministral3MLP
    MinistralMLP Mistral4MLP MistralLarge4TextMLP MistralMLP MllamaTextMLP Molmo2ImageProjectorMLP Molmo2MLP
    Molmo3ImageProjectorMLP Molmo3MLP MuseGlimmerTextMLP MuseSparkTextMLP Olmo2MLP Olmo3MLP OlmoHybridMLP OlmoMLP
    OlmoeMLP Ovis2MLP Ovis2VisionMLP PI05MLP PaddleOCRMLP PixtralMLP Qwen2MLP Qwen2MoeMLP Qwen3MLP Qwen3MoeMLP
    Qwen3NextMLP Qwen3OmniMoeCode2WavMlp Qwen3OmniMoeMLP Qwen3OmniMoeTalkerTextMLP Qwen3OmniMoeThinkerTextMLP
    Qwen3VLMoeTextMLP Qwen3VLTextMLP Qwen3_5MLP Qwen3_5MoeMLP Qwen4ExpTextMLP Qwen4MoeTextMLP Qwen4TextMLP SmolLM3MLP
    SolarOpenMLP StableLmMLP UnlimitedOcrTextMLP VaultGemmaMLP YoutuMLP ZambaMLP
""")

_FULL_HEAD_ROPE_ATTENTIONS = _split_names("""
    AfmoeAttention Apertus1p5TextAttention ApertusAttention ArceeAttention AriaTextAttention BambaAttention
    BeamAttention BitNetAttention ChameleonAttention CohereCompassAttention Cosmos3EdgeTextAttention CwmAttention
    DbrxAttention DeepseekOcr2TextAttention DeepseekOcr2VisionAttention DiffLlamaAttention DoryAttention Dots1Attention
    Dots3NoteAudioAttention Emu3Attention EvollaAttention Exaone4Attention Exaone4_5_Attention ExaoneMoeAttention
    FalconAttention FalconH1Attention FlexOlmoAttention FlintAttention Gemma2Attention Gemma3Attention GemmaAttention
    Glm4MoeAttention Glm4vMoeTextAttention Granite4VisionTextAttention GraniteAttention GraniteDoclingTextAttention
    GraniteMoeAttention GraniteMoeHybridAttention GraniteMoeSWAAttention GraniteMoeSharedAttention GraniteSWAAttention
    HYV3Attention HrmTextAttention HunYuanDenseV1Attention HunYuanMoEV1Attention HunYuanVLDenseV1Attention
    HyperCLOVAXAttention IdeficsAttention Jais2Attention JetMoeAttention Kolibri1Attention Kolibri1_1Attention
    LagunaAttention LaraMiniAttention Lfm2Attention Lfm2MoeAttention Lfm3Attention LlamaAttention MellumAttention
    MiMoV2FlashAttention MiniCPM5MoeAttention MiniMaxAttention MiniMaxM2Attention MiniMaxM3VLAttention
    Ministral3Attention MinistralAttention MistralAttention MixtralAttention MllamaTextSelfAttention
    ModernBertDecoderAttention Molmo2Attention Molmo3Attention MoshiAttention MuseGlimmerTextAttention
    MuseSparkTextAttention NemotronAttention Olmo2Attention Olmo3Attention OlmoAttention OlmoHybridAttention
    OlmoeAttention PI05Attention PaddleOCRAttention Phi3Attention Phi4MultimodalAttention PhimoeAttention
    PixtralAttention Qwen2Attention Qwen2MoeAttention Qwen2VLAttention Qwen2_5OmniAttention Qwen2_5_VLAttention
    Qwen3Attention Qwen3MoeAttention Qwen3NextAttention Qwen3OmniMoeCode2WavAttention
    Qwen3OmniMoeTalkerCodePredictorAttention Qwen3OmniMoeThinkerTextAttention Qwen3VLMoeTextAttention
    Qwen3VLTextAttention Qwen3_5Attention Qwen3_5MoeAttention Qwen4ExpTextAttention Qwen4MoeTextAttention
    Qwen4TextAttention RecurrentGemmaAttention SeedOssAttention SmolLM3Attention SolarOpenAttention Starcoder2Attention
    Step3p7Attention T5Gemma2MergedAttention T5Gemma2SelfAttention UnlimitedOcrTextAttention VaultGemmaAttention
    Zamba2Attention ZayaAttention
""")
_LATENT_ROPE_ATTENTIONS = _split_names("""
    AXK1Attention DeepseekV3Attention Glm4MoeLiteAttention MiniCPM3Attention Mistral4Attention YoutuAttention
""")
_PARTIAL_ROPE_ATTENTIONS = _split_names("""
    PersimmonAttention PhiAttention StableLmAttention
""")

# Attention classes whose `apply_rotary_pos_emb` computes `x * cos + rotate_half(x) * sin` with Llama's `rotate_half`.
# Each maps to its attribute that holds the last dimension of the tensors that it passes to that function.
ROPE_DIM_ATTRIBUTES = {
    **dict.fromkeys(_FULL_HEAD_ROPE_ATTENTIONS, "head_dim"),
    **dict.fromkeys(_LATENT_ROPE_ATTENTIONS, "qk_rope_head_dim"),
    **dict.fromkeys(_PARTIAL_ROPE_ATTENTIONS, "rotary_ndims"),
    "GPTNeoXAttention": "head_size",
}
