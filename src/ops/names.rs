//! The other names that exporters write for our ops and their attributes: a line for each.
//!
//! A name belongs here if its nodes have the ports and the meaning of the op's own. One that differs in
//! either is a [`Declaration`] in the op's module, whose `build` adapts it to the same kernel.

use super::{Attributes, Declaration};
use Other::{Attribute, Name};

enum Other {
    /// A node's type, and the domains that it is written in.
    Name(&'static str, &'static [&'static str]),
    /// An attribute as the op knows it, and its other spellings.
    Attribute(&'static str, &'static [&'static str]),
}

const MMLAB: &[&str] = &["mmdeploy", "mmcv"];
const MMLAB_OR_DEFAULT: &[&str] = &["mmdeploy", "mmcv", ""];
const DEFAULT: &[&str] = &[""];
const TRT_OR_DEFAULT: &[&str] = &["TRT", ""];
const CONTRIB_OR_DEFAULT: &[&str] = &["ai.onnx.contrib", ""];
const NVIDIA: &[&str] = &["nvidia", "com.nvidia", "trt", "trt.plugins"];

const DCN_V2: &str = "MMCVModulatedDeformConv2d";
const GRID_2D: &str = "GridSampler2DTRT";
const BEVFORMER_ATTENTION: &str = "MultiScaleDeformableAttnTRT";
const NVIDIA_ATTENTION: &str = "MultiscaleDeformableAttnPlugin_TRT";

/// Each line starts with the op's own name. Ops that share a parser share its spellings.
const OTHERS: &[(&str, Other)] = &[
    (DCN_V2, Name(DCN_V2, DEFAULT)),
    (DCN_V2, Name("ModulatedDeformConv2d", MMLAB_OR_DEFAULT)),
    (DCN_V2, Name("DCNv2", DEFAULT)),
    (DCN_V2, Name("DCN", DEFAULT)),
    (DCN_V2, Name("ModulatedDeformableConv2dTRT", DEFAULT)),
    (DCN_V2, Name("ModulatedDeformableConv2dTRT2", DEFAULT)),
    (DCN_V2, Attribute("groups", &["group"])),
    (DCN_V2, Attribute("deform_groups", &["deformable_groups", "deformable_group"])),
    ("MMCVDeformConv2d", Name("MMCVDeformConv2d", DEFAULT)),
    ("DCNv2_TRT", Name("DCNv2_TRT", DEFAULT)),
    ("DCNv2_TRT", Name("_DCNv2", CONTRIB_OR_DEFAULT)),
    (GRID_2D, Name(GRID_2D, DEFAULT)),
    (GRID_2D, Name("GridSampler2DTRT2", DEFAULT)),
    (GRID_2D, Name("GridSampler3DTRT", DEFAULT)),
    (GRID_2D, Name("GridSampler3DTRT2", DEFAULT)),
    ("RotateTRT", Name("RotateTRT", DEFAULT)),
    ("RotateTRT", Name("RotateTRT2", DEFAULT)),
    ("ROIAlign_TRT", Name("ROIAlign_TRT", TRT_OR_DEFAULT)),
    ("ROIAlign_TRT", Name("ROIAlignX_TRT", TRT_OR_DEFAULT)),
    ("PyramidROIAlign_TRT", Name("PyramidROIAlign_TRT", TRT_OR_DEFAULT)),
    (BEVFORMER_ATTENTION, Name(BEVFORMER_ATTENTION, DEFAULT)),
    (BEVFORMER_ATTENTION, Name("MultiScaleDeformableAttnTRT2", DEFAULT)),
    (NVIDIA_ATTENTION, Name(NVIDIA_ATTENTION, NVIDIA)),
    ("MMCVCARAFE", Name("MMCVCARAFENaive", MMLAB)),
    ("bev_pool_v2", Name("BEVPoolV2TRT", DEFAULT)),
    ("bev_pool_v2", Name("BEVPoolV2TRT2", DEFAULT)),
    ("bev_pool_v2", Attribute("output_height", &["out_height"])),
    ("bev_pool_v2", Attribute("output_width", &["out_width"])),
    ("EfficientNMS_TRT", Name("EfficientNMS_TRT", TRT_OR_DEFAULT)),
    ("EfficientNMSX_TRT", Name("EfficientNMSX_TRT", TRT_OR_DEFAULT)),
    ("EfficientNMSX_TRT", Name("EfficientIdxNMS_TRT", TRT_OR_DEFAULT)),
    ("EfficientNMSX_TRT", Name("YOLO_NMS_TRT", TRT_OR_DEFAULT)),
    ("EfficientRotatedNMS_TRT", Name("EfficientRotatedNMS_TRT", TRT_OR_DEFAULT)),
    ("BatchedNMSDynamic_TRT", Name("BatchedNMSDynamic_TRT", TRT_OR_DEFAULT)),
    ("BatchedNMS_TRT", Name("BatchedNMS_TRT", TRT_OR_DEFAULT)),
    ("TRTInstanceNormalization", Name("TRTInstanceNormalization", DEFAULT)),
    ("TRTInstanceNormalization", Name("MMCVInstanceNormalization", MMLAB_OR_DEFAULT)),
    ("LayerNorm", Name("LayerNorm", TRT_OR_DEFAULT)),
    ("LayerNorm", Name("LayerNorm", NVIDIA)),
    ("LayerNorm", Attribute("gamma", &["weight"])),
    ("LayerNorm", Attribute("beta", &["bias"])),
    ("PPScatterPlugin", Name("PPScatterPlugin", DEFAULT)),
    ("PPScatterPlugin", Name("PillarScatterPlugin", DEFAULT)),
    ("ScatterBEV", Name("ScatterBEV", DEFAULT)),
    ("InverseTRT", Name("InverseTRT", DEFAULT)),
    ("InverseTRT", Name("InverseTRT2", DEFAULT)),
];

/// An op author's library has none of our ops, and so none of their names.
fn others(op: &str) -> impl Iterator<Item = &'static Other> {
    OTHERS.iter().filter(move |(own, _)| cfg!(feature = "server") && *own == op).map(|(_, other)| other)
}

impl Declaration {
    /// Each domain and node type under which it is registered.
    pub fn qualified_names(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        let others = others(self.name).filter_map(|other| match *other {
            Name(name, domains) => Some((name, domains)),
            Attribute(..) => None,
        });
        let names = std::iter::once((self.name, self.domains)).chain(others);
        names.flat_map(|(name, domains)| domains.iter().map(move |&domain| (domain, name)))
    }

    /// Its own name, and then the others.
    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        let mut names = vec![self.name];
        for (_, name) in self.qualified_names() {
            if !names.contains(&name) {
                names.push(name);
            }
        }
        names.into_iter()
    }

    pub fn answers_to(&self, domain: &str, name: &str) -> bool {
        let domain = if domain == "ai.onnx" { "" } else { domain };
        self.qualified_names().any(|own| own.1 == name && (self.any_domain || own.0 == domain))
    }
}

impl Attributes<'_> {
    /// The spelling that the node uses for one of `op`'s attributes, which is the op's own if it has none.
    pub(super) fn spelling_of(&self, op: &str, attribute: &'static str) -> &'static str {
        let spellings = others(op).flat_map(|other| match *other {
            Attribute(own, spellings) if own == attribute => spellings,
            _ => &[],
        });
        let mut names = std::iter::once(attribute).chain(spellings.copied());
        names.find(|name| self.0(name).is_some()).unwrap_or(attribute)
    }
}
