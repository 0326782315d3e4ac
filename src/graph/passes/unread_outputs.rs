//! Drops an optional last output that nothing reads, such as attention's weights.

use super::Editor;
use crate::graph::declaration_of;

pub fn drop_unread(editor: &mut Editor, index: usize) -> Option<()> {
    let node = editor.node(index)?;
    let port = declaration_of(node)?.outputs.get(node.output.len().checked_sub(1)?)?;
    let mut node = (port.optional && !editor.is_read(node.output.last()?)).then(|| node.clone())?;
    node.output.pop();
    editor.put(index, node);
    Some(())
}
