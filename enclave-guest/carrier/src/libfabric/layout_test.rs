//! Has the C compiler check the declarations in `abi` against libfabric's own headers.

use std::fmt::Write;
use std::mem::offset_of;
use std::process::Command;

use super::abi::*;

#[test]
fn the_declarations_agree_with_the_headers() {
    let mut source = String::new();
    for header in ["fabric", "fi_cm", "fi_domain", "fi_endpoint", "fi_errno"] {
        writeln!(source, "#include <rdma/{header}.h>").unwrap();
    }
    let mut require = |condition: String| writeln!(source, "_Static_assert({condition}, \"{condition}\");").unwrap();

    macro_rules! constants {
        ($($name:ident)*) => { $(require(format!("{} == {}ULL", stringify!($name), $name));)* };
    }
    constants!(FI_MSG FI_RECV FI_SEND FI_LOCAL_COMM FI_REMOTE_COMM FI_CONTEXT FI_CONTEXT2 FI_ADDR_UNSPEC);
    constants!(FI_MR_LOCAL FI_MR_VIRT_ADDR FI_MR_ALLOCATED FI_MR_PROV_KEY FI_MR_ENDPOINT);
    constants!(FI_SOCKADDR_IN FI_SOCKADDR_IN6 FI_EP_RDM FI_THREAD_DOMAIN FI_RM_ENABLED FI_CQ_FORMAT_MSG);
    constants!(FI_WAIT_NONE FI_WAIT_FD FI_GETWAIT FI_ENABLE FI_EAGAIN FI_EINTR FI_ENODATA FI_EAVAIL);

    macro_rules! fields {
        ($ours:ident is $theirs:ident: $($field:ident)*) => { $(
            let field = stringify!($field).trim_start_matches("r#");
            require(format!("offsetof(struct {}, {field}) == {}", stringify!($theirs), offset_of!($ours, $field)));
        )* };
    }
    fields!(Info is fi_info: next caps mode addr_format src_addrlen src_addr tx_attr ep_attr domain_attr fabric_attr);
    fields!(TxAttr is fi_tx_attr: inject_size);
    fields!(EpAttr is fi_ep_attr: r#type max_msg_size);
    fields!(DomainAttr is fi_domain_attr: threading resource_mgmt mr_mode);
    fields!(FabricAttr is fi_fabric_attr: prov_name);
    fields!(CqAttr is fi_cq_attr: size format wait_obj);
    fields!(CqEntry is fi_cq_msg_entry: op_context len);
    fields!(CqErrorEntry is fi_cq_err_entry: op_context err);
    fields!(Fid is fid: ops);
    fields!(FidOps is fi_ops: close bind control);
    fields!(Fabric is fid_fabric: ops);
    fields!(FabricOps is fi_ops_fabric: domain trywait);
    fields!(Domain is fid_domain: ops mr);
    fields!(DomainOps is fi_ops_domain: av_open cq_open endpoint);
    fields!(MrOps is fi_ops_mr: reg);
    fields!(Mr is fid_mr: mem_desc);
    fields!(Av is fid_av: ops);
    fields!(AvOps is fi_ops_av: insert);
    fields!(Cq is fid_cq: ops);
    fields!(CqOps is fi_ops_cq: read readerr);
    fields!(Ep is fid_ep: cm msg);
    fields!(CmOps is fi_ops_cm: getname);
    fields!(MsgOps is fi_ops_msg: recv send inject);

    // The carrier allocates these itself.
    require(format!("sizeof(struct fi_av_attr) == {}", size_of::<AvAttr>()));
    require(format!("sizeof(struct fi_cq_attr) == {}", size_of::<CqAttr>()));
    require(format!("sizeof(struct fi_cq_msg_entry) == {}", size_of::<CqEntry>()));
    require(format!("sizeof(struct fi_cq_err_entry) <= {}", size_of::<CqErrorEntry>()));

    let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    std::fs::write(&file, source).unwrap();
    let output = Command::new("cc").arg("-fsyntax-only").arg(file.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
